"""Having the ranks take snapshots into their nodes' memory, and knowing which one is whole.

A grant names a free slot. Once all ranks have reported the same moment under it, that slot has the
newest snapshot. Otherwise it is granted again, so the newest one is never written to.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .....protocol import events
from .....protocol.ranks import Ranks, name_ranks
from .....protocol.snapshots import KeepSettings, Manifest
from ....messages.snapshots import SLOTS, Grant, Taken
from ...core import Core
from ...rank_set import RankSet
from ...tasks import TaskRecord
from ..loops import Loops
from .setup_record import SetupRecord


@dataclass(frozen=True)
class Order:
    settings: KeepSettings
    job: str
    folder: Path | None


@dataclass
class InMemory:
    slot: int
    manifest: Manifest
    payloads: dict[str, bytes]
    folder: Path | None  # that it is to be written to
    size: int
    seconds: float  # that the next may take


class Taker:
    """Owns the grant, the reports under it and the newest whole snapshot. On the hub's loop."""

    def __init__(
        self, core: Core, loops: Loops, record: SetupRecord, on_change: Callable[[], None]
    ) -> None:
        self._core, self._loops, self._record, self._on_change = core, loops, record, on_change
        self.order: Order | None = None  # while keeping is on
        self.newest: InMemory | None = None
        self.being_written: InMemory | None = None
        self.grant = Grant()
        self.problem = self._untold = ""
        self._told_in = 0
        self.changed = asyncio.Event()
        self._reports: dict[int, Taken] = {}
        self._booked_at = 0.0
        core.listeners.append(self._after)

    def follow(self, order: Order | None) -> None:
        self.order, self.problem, self._booked_at = order, "", time.monotonic()
        self._grant_anew()

    def _grant_anew(self) -> None:
        number = self.grant.number + 1
        held = tuple(each.slot for each in (self.newest, self.being_written) if each)
        after = max([self.grant.after, *(report.position for report in self._reports.values())])
        self.grant, self._reports = Grant(number, held=held), {}
        if self.order:
            settings, slot = self.order.settings, min(set(range(SLOTS)).difference(held))
            ranks = settings.ranks or frozenset(range(len(self._core.state.notebook.ranks)))
            self.grant = Grant(number, ranks, settings.names, settings.steps, slot, after, held)
        self._core.agents.tell_all(self.grant)
        self.changed.set()
        self._on_change()

    def receive(self, report: Taken) -> None:
        if report.grant != self.grant.number or not self.order:
            return
        first = next(iter(self._reports.values()), report)
        self._reports[report.rank] = report
        if report.position != first.position:
            self._grant_anew()
        elif len(self._reports) == len(self.grant.ranks):
            self._conclude(self.order)
            self._grant_anew()

    def _conclude(self, order: Order) -> None:
        reports, ranks = list(self._reports.values()), self._core.state.notebook
        step = max(report.step for report in reports)
        if failed := {report.rank: report.problem for report in reports if report.problem}:
            problem = failed[min(failed)]
            where = name_ranks(rank for rank in failed if failed[rank] == problem)
            self.tell(f"No snapshot was taken at step {step:,}: on {where}, {problem}.")
            return
        what = self._core.agents.record.id, order.job, self.grant.number, step, time.time()
        manifest = Manifest(*what, ranks.nodes, ranks.procs, order.settings, self._record.setup)
        size, seconds = sum(each.size for each in reports), max(each.seconds for each in reports)
        payloads, self._booked_at = self._record.payloads(), time.monotonic()
        self.newest = InMemory(self.grant.slot, manifest, payloads, order.folder, size, seconds)
        self.problem = ""

    def tell(self, problem: str) -> None:
        """Once in each cell. If none is running, the next one says it."""
        self.problem = self._untold = problem
        if host := self.host():
            self._warn(host.number)

    def _warn(self, task: int) -> None:
        problem, self._untold = self._untold, ""
        if problem and task != self._told_in:
            self._told_in = task
            text = f"Warning: {problem} Earlier snapshots stay as they are."
            self._core.emit(events.Notice(text, task=task), self._core.state.notebook)

    def _after(self, event: events.Event, _: RankSet) -> None:
        if isinstance(event, events.Started) and event.kind is events.TaskKind.CELL:
            self._warn(event.task)
        elif isinstance(event, events.Finished):
            self.changed.set()
            first = next(iter(self._reports.values()), None)
            if first and first.task == event.task:
                may_report = self._core.state.tasks[event.task].busy.union(self._reports)
                if not self.grant.ranks <= may_report:
                    self._grant_anew()

    def take_problem(self) -> str:
        self._untold = ""
        return self.problem

    def host(self) -> TaskRecord | None:
        """The cell that all keeping ranks are running."""
        keepers: Ranks = self.grant.ranks
        cells = (task for task in self._core.state.notebook.running_tasks() if task.is_cell)
        return next((task for task in cells if keepers and keepers <= task.busy), None)

    @property
    def is_due(self) -> bool:
        every = self.order.settings.every if self.order else 0
        return bool(every) and time.monotonic() - self._booked_at >= every

    async def book(self) -> bool:
        """Ask for one at the end of the next step. Returns whether the ranks are taking steps."""
        if not (host := self.host()) or host.troubled:
            return False
        self._booked_at = time.monotonic()
        return await self._loops.book_snapshot(self._core.state.notebook, host, self.grant.ranks)
