"""The hub's records of tasks: whole for the latest, and in brief for the older."""

from __future__ import annotations

import asyncio
import itertools
from dataclasses import dataclass, field

from ...protocol.errors import SpmdError
from ...protocol.events import TaskKind
from ...protocol.ranks import Ranks

_KEPT_WHOLE = 100
_KEPT = 10_000


@dataclass
class Span:
    """Where a task's events are in the journal. `OutputPager` writes it."""

    start: int = 0
    end: int = 0
    milestones: list[bytes] = field(default_factory=list)  # its start and finishes, as journalled


@dataclass
class TaskRecord:
    """One task. Apart from `span` and `grown`, only `HubState` changes it."""

    number: int
    kind: TaskKind
    cell: int
    ranks: Ranks
    span: Span = field(default_factory=Span)
    kernel: int = 0  # which asked for it
    grown: asyncio.Event = field(default_factory=asyncio.Event)  # set by each journalled event
    interrupts: int = 0  # that have been sent to the ranks
    requests: int = 0  # the user's interrupts, of which the first may be put off
    is_visit: bool = False  # it runs beside the cell that its ranks are busy with
    is_background: bool = False
    interrupted_by_hub: bool = False
    troubled: bool = False  # it did not end well on some rank
    problem: str = ""  # the first failure
    alarming: bool = False  # more went wrong than the user's own interrupt
    reported: bool = False  # a later cell has been refused because of that
    recovering: bool = False
    began_at: float = 0.0
    heard_at: float = 0.0  # when it last printed, or one of its prompts was answered

    def __post_init__(self) -> None:
        self.busy = set(self.ranks)

    @property
    def is_open(self) -> bool:
        return bool(self.busy) or self.recovering

    @property
    def interrupted(self) -> bool:
        return self.requests > 0

    @property
    def expects_releases(self) -> bool:
        return self.interrupted or self.reported

    @property
    def is_cell(self) -> bool:
        return self.kind is TaskKind.CELL

    @property
    def title(self) -> str:
        others = {
            TaskKind.DEBUG: "a debugger",
            TaskKind.CALL: "a pull, a push or another short task",
            TaskKind.HEAL: "healing",
        }
        return others.get(self.kind, f"cell {self.cell}")


class Tasks:
    """The records by number. Of thousands of old tasks, only a tuple each is kept."""

    def __init__(self) -> None:
        self.latest = 0
        self._whole: dict[int, TaskRecord] = {}
        self._old: dict[int, tuple[TaskKind, int, int, int, int]] = {}  # cell, kernel and span

    def add(self, kind: TaskKind, cell: int | None, ranks: Ranks, kernel: int = 0) -> TaskRecord:
        if len(self._whole) >= _KEPT_WHOLE:
            for task in list(self._whole.values())[: -_KEPT_WHOLE // 2]:
                if not task.is_open:
                    del self._whole[task.number]
                    span = task.span.start, task.span.end
                    self._old[task.number] = task.kind, task.cell, task.kernel, *span
            self._old = {n: old for n, old in self._old.items() if n > self.latest - _KEPT}
        self.latest += 1
        task = TaskRecord(self.latest, kind, cell or self.latest, ranks, kernel=kernel)
        self._whole[self.latest] = task
        return task

    def get(self, number: int) -> TaskRecord | None:
        if number in self._old and number > self.latest - _KEPT:
            kind, cell, kernel, start, end = self._old.pop(number)
            span = Span(start, end)
            self._whole[number] = TaskRecord(number, kind, cell, frozenset(), span, kernel)
        return self._whole.get(number)

    def __getitem__(self, number: int) -> TaskRecord:
        if not (task := self.get(number)):
            raise SpmdError(f"That output is gone: only the last {_KEPT:,} cells can be shown.")
        return task

    def open(self) -> list[TaskRecord]:
        return [task for task in self._whole.values() if task.is_open]

    def of_cell(self, wanted: int | None) -> tuple[int, ...]:
        """The latest run of a cell. It has several tasks if it used `%spmd` several times.

        With no number it is the latest but for visits, as it is their host that is of interest.
        """
        known = {n: (task.kind, task.cell, task.kernel) for n, task in self._whole.items()}
        latest_first = sorted((known | self._old).items(), reverse=True)
        visits = () if wanted else {n for n, task in self._whole.items() if task.is_visit}
        cells = ((n, f[1:3]) for n, f in latest_first if f[0] is TaskKind.CELL and n not in visits)
        runs = itertools.groupby(cells, lambda cell: cell[1])
        tasks = ([n for n, _ in run] for (cell, _), run in runs if cell == (wanted or cell))
        if not (found := next(tasks, [])):
            raise SpmdError(
                f"Cell {wanted} ran nothing on the ranks. "
                "Give the number shown beside a %%spmd cell."
                if wanted
                else "No cell has run on the ranks yet."
            )
        return tuple(reversed(found))
