"""The magics that keep training state, and go on from it."""

from __future__ import annotations

from IPython.core.magic import magics_class

from ...client import session
from ...client.snapshots import keep
from ...protocol.errors import SpmdError
from ..parsing.magic_options import MagicsWithOptions, read_switch
from .declaring import line_magic


@magics_class
class SnapshotMagics(MagicsWithOptions):
    @line_magic
    def spmd_keep(self, line: str) -> None:
        """Take snapshots of training state, which outlive a dead rank and the job's time limit.

          %spmd_keep NAME... [every=5m] [steps=50] [dir=FOLDER] [ranks=0-3]
          %spmd_keep [now|off]

        They are taken between steps, and at the end of a cell that took steps. Name modules,
        optimizers, anything with a state_dict(), tensors and plain values; the random state is
        kept too. dir= is the shared folder for the copy on the disk, or none. `now` takes one at
        once, and `off` stops. With no argument, it says what is kept.
        """
        names, options = self._names_and_options("spmd_keep", line)
        allocation, word = session.current(), " ".join(names).lower()
        if word not in ("", "now", "off"):
            allocation.keep(names, **options)  # type: ignore[arg-type]
            return
        if options:
            raise SpmdError("Options go with the names, as in `%spmd_keep model opt every=2m`.")
        if word == "now":
            path = allocation.snapshot()
            print(f"The snapshot is in {path}" if path else "The snapshot is in the nodes' memory.")
            return
        if word == "off":
            allocation.stop_keeping()
        with allocation._link.connected() as connection:
            print(keep.describe(keep.look(allocation._link, connection)))

    @line_magic
    def spmd_resume(self, line: str) -> None:
        """Go on from the newest snapshot: after a dead rank, a CUDA error, a NaN, or in a new job.

          %spmd_resume [job=N] [dir=FOLDER] [setup=false] [dry_run]

        It replaces the ranks that are dead or cannot use their GPU, runs the `%%spmd setup` cells
        again on all ranks, and loads the snapshot. Then run the loop's cell again. job= and dir=
        choose another snapshot. setup=false loads into the objects as they are, and dry_run only
        says what would be done.
        """
        options = {"setup": "true"} | self._options("spmd_resume", line)
        setup, dry_run = read_switch("setup", options), read_switch("dry_run", options)
        session.current().resume(
            setup=setup, dry_run=dry_run, job=options.get("job"), dir=options.get("dir")
        )
