"""The magics that find the rank and the tensor that went wrong, and the rank that is slow."""

from __future__ import annotations

import re

from IPython.core.magic import magics_class
from IPython.display import display

from ...client import session
from ...protocol.errors import SpmdError
from ..display import diagnosis
from ..parsing.magic_options import MagicsWithOptions, read_switch
from .declaring import line_cell_magic


@magics_class
class DiagnosisMagics(MagicsWithOptions):
    @line_cell_magic
    def spmd_diff(self, line: str, cell: str | None = None) -> None:
        """Find what differs between ranks that should hold the same, or from a plain model.

          %spmd_diff NAME... [strict] [ranks=0-3]
          %spmd_diff model ref=plain [rtol=1e-3] [atol=1e-5]
          %%spmd_diff model [ref=plain]

        Name modules, optimizers, tensors or containers. During a loop, they are read just before
        the optimizer steps. `strict` also reports what DDP allows, such as BatchNorm's statistics.
        ref= is a single-process model on the ranks. As %%spmd_diff, it runs the body, and names the
        first module whose output or gradient is not finite, or differs from the reference's.
        """
        names, options = self._names_and_options("spmd_diff", line)
        if bare := [name for name in names if name.lower().lstrip("-") == "strict"]:
            names, options["strict"] = [name for name in names if name not in bare], "true"
        strict = read_switch("strict", options)
        found = session.current().diff(names, code=cell, strict=strict, **options)  # type: ignore[arg-type]
        self._show(found, diagnosis.of_diff(found))

    @line_cell_magic
    def spmd_profile(self, line: str, cell: str | None = None) -> None:
        """Show where each rank's time goes, which one holds the others up, and whose memory grows.

          %spmd_profile [5s] [ranks=0-3]
          %spmd_profile steps=3 [trace=run.json]
          %%spmd_profile [trace=run.json]

        It samples the cell that is running, or as %%spmd_profile the body. With trace=, torch's
        profiler runs too, and all ranks' events go into one file on this machine, for Perfetto.
        """
        line = re.sub(r"(?i)(?<!\S)-*(time|duration)\s*=", "", line)
        words, options = self._names_and_options("spmd_profile", line)
        if any(word.lower().endswith((".json", ".gz", "trace")) for word in words):
            raise SpmdError("To write a trace, name its file as in trace=run.json.")
        found = session.current().profile(" ".join(words) or None, code=cell, **options)  # type: ignore[arg-type]
        self._show(found, diagnosis.of_profile(found))

    def _show(self, result: object, html: str) -> None:
        if hasattr(self.shell, "kernel"):
            display({"text/plain": str(result), "text/html": html}, raw=True)
        else:
            print(result)
