"""%spmd_resume: making the ranks whole, running the set-up again, and loading a snapshot."""

from __future__ import annotations

import textwrap
from dataclasses import replace

from ...output.wording import count, describe_snapshot, duration, size
from ...protocol import messages
from ...protocol.errors import Code, SpmdError
from ...protocol.ranks import Ranks, name_ranks
from ...protocol.snapshots import (
    DropState,
    LoadSnapshot,
    OpenStoredPush,
    PrepareResume,
    Push,
    ResumePrepared,
    Setup,
    SetupCell,
    SnapshotLoaded,
    StateDropped,
)
from ...protocol.transfers import PREDEFINED, Assign, DropPush, Unpack
from ...protocol.work import Cell
from ..cells import running
from ..cells.calls import CallFailed, call
from ..cells.results import CellError
from ..connection.job_link import JobLink
from ..connection.requests import HubConnection
from ..ui.frontend import View
from ..ui.progress import ProgressLine, some
from . import keep, setup_edits
from .cell_names import CellNames
from .setup_recorder import SetupRecorder

_UNHARMED = "Nothing was resumed, and the snapshot is unharmed."
_MEANWHILE = "Until %spmd_resume succeeds, do not train on: nothing is being kept."


class Resume:
    """The steps of one. Whichever of them fails, it can be run again from the start."""

    def __init__(
        self,
        link: JobLink,
        connection: HubConnection,
        recorder: SetupRecorder,
        request: PrepareResume,
        replays: bool,
    ) -> None:
        self._link, self._connection, self._recorder = link, connection, recorder
        recorder.send_pushes(connection)
        connection.confirm()
        with link.reshaping(connection):
            prepared = keep.wait_for(
                connection, request, "Getting the ranks and the snapshot ready."
            )
        assert isinstance(prepared, ResumePrepared)
        self._prepared, self._manifest, self.step = (
            prepared,
            prepared.manifest,
            prepared.manifest.step,
        )
        self._all = frozenset(range(link.world_size))
        self._setup = prepared.setup
        if replays:
            self._setup = setup_edits.updated(self._manifest.setup, prepared.setup)
        self._steps = setup_edits.in_order(self._setup if replays else Setup())

    def describe(self) -> str:
        """For a dry run."""
        prepared, names = self._prepared, "`, `".join(self._manifest.settings.names)
        lines = [f"Replace {name_ranks(prepared.replaced)}."] if prepared.replaced else []
        if prepared.lost_nodes:
            lines = [f"Restart the ranks without {','.join(prepared.lost_nodes)}."]
        for step in self._steps:
            where = f" on {name_ranks(step.ranks)}" if step.ranks else ""
            if isinstance(step, SetupCell):
                lines.append(f"Run{where}:\n{textwrap.indent(step.code.strip(), '    ')}")
            else:
                left_out = "" if step.digest else f", but its {size(step.size)} were not remembered"
                lines.append(f"Push `{'`, `'.join(step.names)}`{where}{left_out}.")
        source = "the nodes' memory" if prepared.in_memory else prepared.info.path
        lines.append(f"Load `{names}` of {describe_snapshot(prepared.info)}, from {source}.")
        return "\n".join(["Nothing was changed. %spmd_resume would do this:", *lines])

    def carry_out(self, progress: ProgressLine) -> None:
        connection, prepared = self._connection, self._prepared
        self._recorder.store(connection, self._setup)
        self._link.has_setup = True
        try:
            if absent := (self._manifest.settings.ranks or self._all) - self._all:
                raise CallFailed(
                    f"It is that of {name_ranks(absent)} too, which this allocation lacks."
                )
            dropped = call(connection, self._all, self._what_to_drop())
            for at, step in enumerate(self._steps, 1):
                progress.say(f"Running the set-up again: {at} of {len(self._steps)}")
                if ranks := (step.ranks or self._all) & self._all:
                    self._run(step, ranks) if isinstance(step, SetupCell) else self._push(
                        step, ranks
                    )
            progress.say(f"Loading the snapshot of step {self.step:,}")
            loaded = self._load()
        except CallFailed as failure:
            raise SpmdError(f"{_UNHARMED} {failure}\n{_MEANWHILE}") from None
        notes = [self._headline(dropped), *self._notes(dropped, loaded)]
        try:
            if settings := prepared.settings:
                keep.start(self._link, connection, settings, takes_one=not prepared.in_memory)
        except SpmdError as error:
            notes.append(f"Warning: no new snapshots are taken. {error}")
        progress.result = "\n".join(notes)

    def _what_to_drop(self) -> DropState:
        names = CellNames(*(step.code for step in self._steps if isinstance(step, SetupCell)))
        pushed = {
            n for step in self._steps if isinstance(step, Push) and step.digest for n in step.names
        }
        made = ((names.bound - names.needed) | pushed) - PREDEFINED
        has_new_ranks = bool(self._prepared.replaced)
        return DropState(tuple(sorted(made)), tuple(sorted(names.read - made)), has_new_ranks)

    def _run(self, cell: SetupCell, ranks: Ranks) -> None:
        run = messages.Run(ranks, Cell(cell.code), self._link.ui.frontend.cell_number())
        try:
            running.finish(self._connection, run, View())
        except CellError as error:
            first_line = cell.code.strip().partition("\n")[0][:60]
            advice = [
                f"{_UNHARMED} That was the set-up cell that begins `{first_line}`. Mend it and run "
                "it, and then %spmd_resume again. All that it needs has to come from a %%spmd "
                "setup cell or a push.",
                *self._about_large_pushes(),
            ]
            error.args = ("\n".join([str(error), *advice]),)
            raise

    def _push(self, push: Push, ranks: Ranks) -> None:
        if push.digest:
            self._connection.call(OpenStoredPush(push.digest, ranks), messages.Done)
            try:
                call(self._connection, ranks, Unpack(push.names))
            finally:
                self._connection.send(DropPush())
            call(self._connection, ranks, Assign(push.names))

    def _load(self) -> dict[int, SnapshotLoaded]:
        prepared, ranks = self._prepared, self._manifest.settings.ranks or self._all
        load = LoadSnapshot(
            self.step, self._manifest.world_size, prepared.grant, prepared.info.path
        )
        try:
            return call(self._connection, ranks, load)
        except CallFailed as failure:
            if failure.code is Code.OTHER_SHARDING:
                newest = keep.written(self._link, self._connection).newest
                if newest and newest.path:
                    return call(self._connection, ranks, replace(load, path=newest.path))
            raise

    def _headline(self, dropped: dict[int, StateDropped]) -> str:
        prepared, new = self._prepared, self._prepared.replaced
        ranks = ""
        if prepared.lost_nodes:
            lost = ",".join(prepared.lost_nodes)
            ranks = f"Without {lost}, there are {count(len(self._all), 'rank')}, all new. "
        elif new:
            ranks = f"{name_ranks(new).capitalize()} {'is' if len(new) == 1 else 'are'} back. "
        behind = max(each.step for each in dropped.values()) - self.step
        if prepared.info.job:
            since = f" of job {prepared.info.job}, taken {duration(prepared.info.age)} ago"
        elif behind > 0:
            since = f", {count(behind, 'step')} ago"
        else:
            since = f", taken {duration(prepared.info.age)} ago"
        return f"{ranks}Resumed from step {self.step:,}{since}."

    def _notes(
        self, dropped: dict[int, StateDropped], loaded: dict[int, SnapshotLoaded]
    ) -> list[str]:
        notes, before = self._about_large_pushes(), self._manifest.world_size
        if holders := sorted({name for each in dropped.values() for name in each.holders}):
            has_moved = any(each.has_moved for each in dropped.values())
            notes.append(
                f"The old model is still held by {some([f'`{name}`' for name in holders])}"
                f"{', and was moved to the CPU' * has_moved}. Make those again, or build them in a "
                "%%spmd setup cell."
            )
        if before != len(self._all):
            notes.append(f"It was resharded from {count(before, 'rank')} to {len(self._all)}.")
            if names := sorted({name for each in loaded.values() for name in each.per_rank}):
                notes.append(
                    f"Parts of `{'`, `'.join(names)}` differed between the ranks, and are not "
                    f"DTensors. Each rank has those of the old rank of its number, modulo {before}."
                )
        return notes

    def _about_large_pushes(self) -> list[str]:
        large = [name for push in self._setup.pushes if not push.digest for name in push.names]
        if not (large and (self._prepared.replaced or not self._prepared.in_memory)):
            return []
        return [
            f"The push of `{'`, `'.join(large)}` was too large to be remembered. Push it again."
        ]
