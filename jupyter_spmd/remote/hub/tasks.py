"""The hub's records of tasks: whole for the latest, and three numbers for each of the older."""

from __future__ import annotations

import asyncio
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...protocol.errors import SpmdError
from ...protocol.events import TaskKind
from ...protocol.ranks import Ranks

_KEPT_WHOLE = 100
_KEPT = 10_000
_NOT_CELLS = (TaskKind.DEBUG, TaskKind.CALL, TaskKind.HEAL)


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
    grown: asyncio.Event = field(default_factory=asyncio.Event)  # set by each journalled event
    interrupts: int = 0  # from the user
    stopped: bool = False  # it was sent an interrupt of the hub's own
    troubled: bool = False  # it did not end well on some rank
    problem: str = ""  # the first failure
    alarming: bool = False  # more went wrong than the user's own interrupt
    reported: bool = False  # a later cell has been refused because of that
    recovering: bool = False
    began_at: float = 0.0
    heard_at: float = 0.0  # when it last printed, or a prompt of its was answered

    def __post_init__(self) -> None:
        self.busy = set(self.ranks)

    @property
    def is_open(self) -> bool:
        return bool(self.busy) or self.recovering

    @property
    def interrupted(self) -> bool:
        return self.interrupts > 0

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
            TaskKind.CALL: "a pull or push",
            TaskKind.HEAL: "healing",
        }
        return others.get(self.kind, f"cell {self.cell}")


class Tasks:
    """The records by number. Thousands of old cells cost three numbers each, and no object."""

    def __init__(self) -> None:
        self.latest = 0
        self._whole: dict[int, TaskRecord] = {}
        # Rings, by number. A task that is not a cell has its kind in place of one, below zero.
        self._cells, self._starts, self._ends = (array("q", [0]) * _KEPT for _ in range(3))

    def add(self, kind: TaskKind, cell: int | None, ranks: Ranks) -> TaskRecord:
        self.latest += 1
        task = TaskRecord(self.latest, kind, cell or self.latest, ranks)
        self._cells[task.number % _KEPT] = task.cell if task.is_cell else ~_NOT_CELLS.index(kind)
        if len(self._whole) >= _KEPT_WHOLE:
            self._abridge()
        self._whole[task.number] = task
        return task

    def _abridge(self) -> None:
        for task in list(self._whole.values())[: -_KEPT_WHOLE // 2]:
            if not task.is_open:
                del self._whole[task.number]
                if self._is_kept(task.number):
                    at = task.number % _KEPT
                    self._starts[at], self._ends[at] = task.span.start, task.span.end

    def _is_kept(self, number: int) -> bool:
        return max(0, self.latest - _KEPT) < number <= self.latest

    def get(self, number: int) -> TaskRecord | None:
        if number not in self._whole and self._is_kept(number):
            at = number % _KEPT
            cell, span = self._cells[at], Span(self._starts[at], self._ends[at])
            kind = _NOT_CELLS[~cell] if cell < 0 else TaskKind.CELL
            self._whole[number] = TaskRecord(number, kind, max(cell, 0), frozenset(), span)
        return self._whole.get(number)

    def __getitem__(self, number: int) -> TaskRecord:
        if not (task := self.get(number)):
            raise SpmdError(f"That output is gone: only the last {_KEPT:,} cells can be shown.")
        return task

    def open(self) -> list[TaskRecord]:
        return [task for task in self._whole.values() if task.is_open]

    def of_cell(self, wanted: int | None) -> tuple[int, ...]:
        """The latest run of a cell. It has several tasks if it used `%spmd` several times."""
        found: list[int] = []
        for number, cell in self._cells_latest_first():
            if cell == (wanted := wanted or cell):
                found.append(number)
            elif found:
                break
        if not found:
            raise SpmdError(
                f"Cell {wanted} ran nothing on the ranks. "
                "Give the number shown beside a %%spmd cell."
                if wanted
                else "No cell has run on the ranks yet."
            )
        return tuple(reversed(found))

    def _cells_latest_first(self) -> Iterator[tuple[int, int]]:
        for number in range(self.latest, max(0, self.latest - _KEPT), -1):
            if (cell := self._cells[number % _KEPT]) >= 0:
                yield number, cell
        for task in self._whole.values():  # one may have run for all this time
            if task.is_cell and not self._is_kept(task.number):
                yield task.number, task.cell
