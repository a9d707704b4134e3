"""The hub's knowledge of ranks and tasks. It does no I/O."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace

from ..protocol import events
from ..protocol.errors import SpmdError
from ..protocol.events import Failure, Finished, RankState, TaskKind
from ..protocol.messages import Run
from ..protocol.ranks import Ranks, format_ranks, name_ranks

_MAX_TASKS_KEPT = 10_000
_DEBUGGABLE = (RankState.FAILED, RankState.INTERRUPTED)


@dataclass
class TaskRecord:
    number: int
    kind: TaskKind
    cell: int
    busy: set[int]
    start: int = 0  # the span of the journal that holds its events
    end: int = 0
    milestones: list[bytes] = field(default_factory=list)  # its start and finishes, as journalled
    grown: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class RankRecord:
    outcome: RankState = RankState.IDLE  # of its last cell, which a pull or pdb does not change
    failure: Failure | None = None
    task: TaskRecord | None = None
    prompting: bool = False

    @property
    def state(self) -> RankState:
        if self.task is None:
            return self.outcome
        return RankState.PAUSED if self.prompting else RankState.RUNNING


class World:
    def __init__(self, size: int) -> None:
        self.ranks = [RankRecord() for _ in range(size)]
        self.tasks: dict[int, TaskRecord] = {}
        self._task_count = 0

    def ranks_in(self, *states: RankState) -> Ranks:
        return frozenset(at for at, rank in enumerate(self.ranks) if rank.state in states)

    @property
    def busy(self) -> bool:
        return any(rank.task for rank in self.ranks)

    def begin(self, run: Run) -> tuple[TaskRecord, Run]:
        """Start a task on all of the ranks that it asks for, or refuse it."""
        if run.kind is TaskKind.DEBUG and not run.ranks:
            run = replace(run, ranks=self._root_cause())
        self._check(run)
        self._task_count += 1
        task = TaskRecord(self._task_count, run.kind, run.cell or self._task_count, set(run.ranks))
        self.tasks[task.number] = task
        if (old := self.tasks.get(task.number - _MAX_TASKS_KEPT)) and not old.busy:
            del self.tasks[old.number]
        for rank in run.ranks:
            self.ranks[rank].task = task
        return task, replace(run, cell=task.cell)

    def _check(self, run: Run) -> None:
        if dead := run.ranks & self.ranks_in(RankState.DEAD):
            raise SpmdError(f"Nothing was run: {self.explain_death(dead)}")
        if busy := run.ranks & self.ranks_in(RankState.RUNNING, RankState.PAUSED):
            task = self.ranks[min(busy)].task
            assert task is not None
            raise SpmdError(
                f"Nothing was run: cell {task.cell} is still running on {name_ranks(busy)}. "
                "%spmd_status shows where. To interrupt it, run "
                "`import jupyter_spmd; jupyter_spmd.current().interrupt()`."
            )
        if run.kind is TaskKind.DEBUG and not run.ranks <= (failed := self.ranks_in(*_DEBUGGABLE)):
            hint = (
                f"It failed on {name_ranks(failed)}: try %debug_rank {min(self._root_cause())}."
                if failed
                else "A failure is kept until the next cell runs on that rank."
            )
            raise SpmdError(f"The last cell did not fail on {name_ranks(run.ranks)}. {hint}")

    def explain_death(self, dead: Ranks) -> str:
        failure = self.ranks[min(dead)].failure
        assert failure is not None
        alive = frozenset(range(len(self.ranks))) - self.ranks_in(RankState.DEAD)
        rescue = f"The others keep their variables and run ranks={format_ranks(alive)} cells. "
        return (
            f"{name_ranks(dead)} died (rank {min(dead)} {failure.summary}). "
            f"{rescue if alive else ''}For new ranks, %deallocate and %allocate again."
        )

    def _root_cause(self) -> Ranks:
        failures = [
            (rank.outcome is RankState.INTERRUPTED, rank.failure.time, at)
            for at, rank in enumerate(self.ranks)
            if rank.state in _DEBUGGABLE and rank.failure
        ]
        if not failures:
            raise SpmdError(
                "There is nothing to debug: no rank failed in its last cell. "
                "A failure is kept until the next cell runs on that rank."
            )
        return frozenset({min(failures)[2]})

    def tasks_of_cell(self, cell: int | None) -> tuple[int, ...]:
        """The latest run of a cell. It has several tasks if it used `%spmd` several times."""
        found: list[TaskRecord] = []
        for task in reversed(self.tasks.values()):
            if task.kind is TaskKind.CELL:
                if task.cell == (found[0].cell if found else cell or task.cell):
                    found.append(task)
                elif found:
                    break
        if not found:
            raise SpmdError(
                f"Cell {cell} ran nothing on the ranks. Give the number shown beside a %%spmd cell."
                if cell
                else "No cell has run on the ranks yet."
            )
        return tuple(task.number for task in reversed(found))

    def apply(self, event: events.Event) -> list[events.Event]:
        """Take note of an event. Returns what to journal for it."""
        match event:
            case events.Prompted() | events.Answered():
                for number in event.ranks:
                    self.ranks[number].prompting = isinstance(event, events.Prompted)
            case Finished():
                # Its last word may come after the news of its death, which has then ended the task.
                event = replace(event, ranks=event.ranks - self.ranks_in(RankState.DEAD))
                self._finish(event)
            case events.Died():
                return self._die(event)
        return [event]

    def _finish(self, event: Finished) -> None:
        for number in event.ranks:
            rank = self.ranks[number]
            if rank.task:
                if rank.task.kind is TaskKind.CELL:
                    rank.outcome, rank.failure = event.state, event.failure
                rank.task.busy.discard(number)
            rank.task, rank.prompting = None, False

    def _die(self, event: events.Died) -> list[events.Event]:
        failure = Failure(event.cause)
        dying = event.ranks - self.ranks_in(RankState.DEAD)
        by_task: dict[int, set[int]] = {}
        for number in dying:
            if task := self.ranks[number].task:
                by_task.setdefault(task.number, set()).add(number)
        finishes = [
            Finished(RankState.DEAD, failure, task=number, ranks=frozenset(ranks))
            for number, ranks in by_task.items()
        ]
        for finished in finishes:
            self._finish(finished)
        for number in dying:
            self.ranks[number] = RankRecord(RankState.DEAD, failure)
        return [replace(event, task=0), *finishes]
