"""The magics that copy variables."""

from __future__ import annotations

from IPython.core.magic import magics_class

from ...client import session
from ...client.variables.steps import check_names
from ...protocol.errors import SpmdError
from ..parsing.magic_options import MagicsWithOptions, read_number
from .declaring import line_magic


@magics_class
class VariableMagics(MagicsWithOptions):
    def _arguments(self, magic: str, line: str, example: str) -> tuple[list[str], str | None]:
        """The names, and the value of the magic's one option."""
        names, options = self._names_and_options(magic, line)
        if not names:
            raise SpmdError(f"%{magic} needs a variable's name, as in `%{magic} {example}`.")
        return names, next(iter(options.values()), None)

    @line_magic
    def spmd_pull(self, line: str) -> None:
        """Copy variables from the ranks into the notebook, under the same names.

          %spmd_pull NAME... [rank=N]

        Each becomes a list by rank or, with rank=N, that rank's value. Tensors arrive on the CPU,
        and a DTensor arrives whole.
        """
        names, text = self._arguments("spmd_pull", line, "loss rank=0")
        rank = None if text is None else read_number("rank", text)
        assert self.shell is not None
        self.shell.user_ns.update(session.current().pull_many(names, rank=rank))

    @line_magic
    def spmd_push(self, line: str) -> None:
        """Copy variables from the notebook to the ranks, under the same names.

          %spmd_push NAME... [ranks=0-3]

        Each rank gets its own copy, with tensors on the CPU. Functions and classes from cells
        travel too. If any rank cannot take a value, no rank is changed.
        """
        names, ranks = self._arguments("spmd_push", line, "config")
        check_names(names, "Assign it to one, and push that.")
        if missing := [name for name in names if name not in self._namespace]:
            raise SpmdError(
                f"Nothing was pushed: `{'`, `'.join(missing)}` is not defined in the notebook."
            )
        values = {name: self._namespace[name] for name in names}
        session.current().push(values, ranks="all" if ranks is None else ranks)
