"""The magics. They parse a line, call the Python API and print."""

from __future__ import annotations

import re
from collections.abc import Mapping

from IPython.core.magic import magics_class

from ...client import session
from ...client.batch import submit
from ...client.batch.job import BatchJob
from ...options.batch_request import OPTIONS as BATCH_OPTIONS
from ...options.request import ENV_PREFIX, Option
from ...options.sbatch_script.adopt import OPTIONS
from ...protocol.errors import SpmdError
from ...protocol.ranks import name_ranks
from ..parsing.magic_options import (
    MagicsWithOptions,
    read_count,
    read_number,
    read_request,
    read_switch,
)
from ..parsing.submit_line import read_submission
from ..parsing.words import split_leading_options, split_words
from .declaring import line_cell_magic, line_magic
from .past_output import show_exactly

_POST_MORTEM = re.compile(r"%debug(_rank)?|(import i?pdb\s*;?\s*)?i?pdb\.pm\(\)")


def _describe_options(options: Mapping[str, Option]) -> str:
    helps = {name: option.help for name, option in options.items()}
    helps[ENV_PREFIX + "NAME"] = "An environment variable for the ranks."
    return "\n".join(f"          {name:<11} {text}" for name, text in helps.items()).lstrip()


@magics_class
class SpmdMagics(MagicsWithOptions):
    @line_cell_magic
    def allocate(self, line: str, cell: str = "") -> None:
        """Get nodes and start the ranks, or re-attach to them.

          %allocate nodes=2 gpus=4 host=mycluster time=2h
          %allocate from=train.sbatch host=mycluster
          %allocate hosts=a,b gpus=8

        As %%allocate, the cell's body is shell set-up, such as `module load`, and may have #SBATCH
        lines. Options are key=value, and {name} in a value is the notebook's variable:

          OPTIONS
        """
        wanted = read_request(line, cell, self._namespace)
        if wanted.dry_run:
            print(session.default.dry_run(wanted))
        else:
            session.default.allocate(wanted)

    allocate.__doc__ = str(allocate.__doc__).replace("OPTIONS", _describe_options(OPTIONS))

    @line_cell_magic
    def spmd_submit(self, line: str, cell: str = "") -> BatchJob | None:
        """Send a script to the queue, as a batch job that survives time limits.

          job = %spmd_submit nodes=2 gpus=4 time=4h train.py --lr 0.1
          job = %spmd_submit launcher=srun -m pkg.train --process_id=$SLURM_PROCID

        The job runs a snapshot of the code, and has status(), logs(), wait() and cancel(). Options
        come before the script. They default to those of the last %allocate, then to the profile.
        As %%spmd_submit, the cell's body is shell set-up.

          OPTIONS
        """
        options, parts = read_submission(line, cell, self._namespace)
        wanted = submit.read_request(options)
        if not wanted.request.dry_run:
            return submit.submit_request(wanted, parts.script, parts.is_module, parts.arguments)
        print(submit.dry_run(wanted, parts.script, parts.is_module, parts.arguments))
        return None

    spmd_submit.__doc__ = str(spmd_submit.__doc__).replace(
        "OPTIONS", _describe_options(BATCH_OPTIONS)
    )

    @line_cell_magic
    def spmd(self, line: str, cell: str | None = None) -> None:
        """Run a cell, or one line, on the ranks.

          %%spmd [ranks=0-3,6] [wait=false] [view=ranks] [at=step] [setup]
          %spmd [ranks=0] [wait=false] [view=ranks] [at=now] CODE

        ranks= takes numbers, ranges, all (the default) or leaders (one per node). The variables
        rank, local_rank, world_size and device are predefined, and your own last between cells.
        With wait=false, the cell runs in the background, and %spmd_output follows it.
        view= is merged (the default), plot for large curves of the printed numbers, ranks for
        each rank's own text, or the one rank to show.
        While a loop runs in the background, at=now runs beside it at once and may not communicate,
        and at=step runs between two of its steps. In those, loop_frame is the loop's frame.
        `setup` marks a cell that builds things, which %spmd_resume runs again.
        """
        cell_id = "" if cell is None else session.default.ui.frontend.cell_id()
        if cell is None:
            line, cell = split_leading_options(line)
            if not cell.strip():
                raise SpmdError(
                    "%spmd needs code on its line. For a whole cell, start it with %%spmd."
                )
        options = self._options("spmd", line)
        if _POST_MORTEM.fullmatch(cell.strip()):  # as a cell, it would replace the failure
            chosen = options.get("ranks", "")
            session.current().debug(int(chosen) if chosen.isdecimal() else None)
            return
        allocation, setup = session.current(), read_switch("setup", options)
        with allocation._recorder.in_cell(cell_id, setup):
            allocation.run(
                cell,
                ranks=options.get("ranks", "all"),
                wait=read_switch("wait", options),
                view=options.get("view", "merged"),
                at=options.get("at"),
                setup=setup,
            )

    @line_magic
    def debug_rank(self, line: str) -> None:
        """Open pdb on a rank: where it failed, where it has stopped, or where it is running.

          %debug_rank [N]

        With no number: a rank that has stopped, else the one that failed first. At the prompt,
        `ranks` lists the ranks, `rank N` switches, `all COMMAND` runs on all that are stopped, and
        `c` or `q` lets them run on.
        """
        words = split_words(line)
        keys = {(word.key or "rank").lstrip("-").lower() for word in words}
        if len(words) > 1 or keys - {"rank", "ranks"}:
            raise SpmdError("%debug_rank takes one rank, as in `%debug_rank 3`.")
        session.current().debug(
            read_number("rank", words[0].value(self._namespace)) if words else None
        )

    @line_magic
    def spmd_output(self, line: str) -> None:
        """Show each rank's exact output in the last %%spmd cell, or in an earlier one.

          %spmd_output [ranks=3] [cell=7] [wait=false]

        cell= is the number that the notebook shows beside the cell. One that is still running is
        followed to its end or until you interrupt, which leaves it running; wait=false shows its
        output so far instead. It also works once the job has ended.
        """
        options = self._options("spmd_output", line)
        cell = read_number("cell", options["cell"]) if "cell" in options else None
        allocation, chosen = session.default.latest(), options.get("ranks", "all")
        if read_switch("wait", options) and allocation.is_running(cell):
            allocation.follow(ranks=chosen, cell=cell)
            return
        rich = hasattr(self.shell, "kernel")
        show_exactly(allocation._events_of(cell), allocation._select(chosen), rich)

    @line_magic
    def spmd_status(self, line: str) -> None:
        """Show the job, its time left, and each rank's state, memory and (if busy) where it is."""
        self._options("spmd_status", line)
        print(session.current()._status(grouped=True))

    @line_magic
    def spmd_interrupt(self, line: str) -> None:
        """Interrupt the cells that run in the background, and wait for them to end.

          %spmd_interrupt [ranks=2-3]

        With ranks=, only those ranks' cells. A training loop stops between two steps.
        """
        options = self._options("spmd_interrupt", line)
        session.current().interrupt(wait=True, ranks=options.get("ranks", "all"))

    @line_magic
    def spmd_restart(self, line: str) -> None:
        """Start fresh ranks on the nodes that are held, whatever the old ones are doing.

          %spmd_restart [cold] [nodes=1] [procs=2]

        The variables go. `cold` also imports torch again, as after an upgrade. nodes= and procs=
        change the world, within what was allocated, until they are given again.
        """
        options = self._options("spmd_restart", line)
        allocation, cold = session.current(), read_switch("cold", options)
        allocation.restart(cold=cold, **{name: read_count(name, n) for name, n in options.items()})
        print(f"Restarted, with fresh {name_ranks(range(allocation.world_size))}.")

    @line_magic
    def deallocate(self, line: str) -> None:
        """Give the nodes back. The ranks' variables go with them."""
        self._options("deallocate", line)
        print(session.default.release())
