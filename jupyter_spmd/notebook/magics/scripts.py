"""The magic that runs a script."""

from __future__ import annotations

from collections.abc import Collection

from IPython.core.magic import magics_class

from ...client import session
from ...options.request import ENV_PREFIX, option_name
from ..parsing.magic_options import MagicsWithOptions, names_of, read_count, read_switch
from ..parsing.words import read_options, split_script_line
from .declaring import line_magic

_SWITCHES = ("cold", "wait")
_FLAGS = {"nodes": "--nnodes", "procs": "--nproc-per-node"}


def _name_of(key: str) -> str:
    return option_name(key) if key.startswith(ENV_PREFIX) else names_of("spmd_run")(key)


def _mention_unused_ranks(implied: Collection[str]) -> None:
    link = session.default.link
    assert link is not None
    held = {"nodes": len(link.nodes), "procs": link.procs}
    if fewer := [name for name in held if name in implied and held[name] > 1]:
        missing = " and ".join(f"{_FLAGS[name]} is 1" for name in fewer)
        more = " ".join(f"{_FLAGS[name]}={held[name]}" for name in fewer)
        print(f"As under torchrun, {missing}. For more ranks, add {more}.")


@magics_class
class ScriptMagics(MagicsWithOptions):
    @line_magic
    def spmd_run(self, line: str) -> None:
        """Run a script as torchrun would, on fresh ranks beside the notebook's.

          %spmd_run [OPTIONS] FILE ARGS
          %spmd_run [OPTIONS] -m MODULE ARGS

        A pasted torchrun line works too. All that follows the script is its own: {name} is the
        notebook's variable (a list gives several arguments), and $VAR and ~ are the rank's. A
        script that is beside the notebook is copied to the nodes if need be, with the code around
        it. The options are:

          nodes=, procs=  Fewer nodes, or fewer ranks on each, than the notebook has.
          env.NAME=       An environment variable, for this run.
          wait=false      Run in the background; %spmd_output follows it.
          view=           As for %%spmd.
          cold            Start each rank as a new Python, with torch not yet imported.

        Until the next cell runs on the ranks, %debug_rank and %spmd_status address the script's.
        """
        found = split_script_line(line, self._namespace, "spmd_run", _SWITCHES)
        options = read_options(
            found.options,
            self._namespace,
            _name_of,
            _SWITCHES.__contains__,
            expands=lambda name: name.startswith(ENV_PREFIX),
        )
        shape = {
            name: read_count(name, options.get(name, "1"))
            for name in ("nodes", "procs")
            if name in options or name in found.implied
        }
        env = {k[len(ENV_PREFIX) :]: v for k, v in options.items() if k.startswith(ENV_PREFIX)}
        allocation = session.current()
        _mention_unused_ranks(shape.keys() - options.keys())
        allocation.run_script(
            found.script,
            found.arguments,
            module=found.is_module,
            nodes=shape.get("nodes"),
            procs=shape.get("procs"),
            env=env,
            cold=read_switch("cold", options),
            wait=read_switch("wait", options),
            view=options.get("view", "merged"),
        )
