"""The hub's knowledge of ranks and tasks. It does no I/O."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field, replace

from ..protocol import events
from ..protocol.errors import SpmdError
from ..protocol.events import BLAME, Failure, Finished, RankState, TaskKind
from ..protocol.messages import Run
from ..protocol.ranks import Ranks, format_ranks, name_ranks

_MAX_TASKS_KEPT = 10_000
_DEBUGGABLE = (RankState.FAILED, RankState.INTERRUPTED, RankState.RELEASED)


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
    interrupted: bool = False
    troubled: bool = False  # it did not end well on some rank
    problem: str = ""  # the first failure
    recovering: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    silence_explained: float = 0.0

    def __post_init__(self) -> None:
        self.ranks = frozenset(self.busy)

    @property
    def is_open(self) -> bool:
        return bool(self.busy) or self.recovering


@dataclass
class RankRecord:
    outcome: RankState = RankState.IDLE  # of its last cell, which a pull or pdb does not change
    failure: Failure | None = None
    task: TaskRecord | None = None
    prompting: bool = False
    waiting: bool = False

    @property
    def state(self) -> RankState:
        if self.task is None:
            return self.outcome
        if self.prompting:
            return RankState.PAUSED
        return RankState.WAITING if self.waiting else RankState.RUNNING


class World:
    def __init__(self, size: int) -> None:
        self.ranks = [RankRecord() for _ in range(size)]
        self.tasks: dict[int, TaskRecord] = {}
        self.latest_task = 0
        self.recovering: TaskRecord | None = None

    def renew(self, size: int) -> None:
        self.ranks = [RankRecord() for _ in range(size)]

    def ranks_in(self, *states: RankState) -> Ranks:
        return frozenset(at for at, rank in enumerate(self.ranks) if rank.state in states)

    @property
    def busy(self) -> bool:
        return any(rank.task for rank in self.ranks)

    @property
    def alive(self) -> Ranks:
        return frozenset(range(len(self.ranks))) - self.ranks_in(RankState.DEAD)

    def running_tasks(self) -> list[TaskRecord]:
        return list({rank.task.number: rank.task for rank in self.ranks if rank.task}.values())

    def begin(self, run: Run) -> tuple[TaskRecord, Run]:
        """Start a task on all of the ranks that it asks for, or refuse it."""
        if run.kind is TaskKind.DEBUG and not run.ranks:
            run = replace(run, ranks=self._root_cause())
        self._check(run)
        self.latest_task += 1
        task = TaskRecord(self.latest_task, run.kind, run.cell or self.latest_task, set(run.ranks))
        self.tasks[task.number] = task
        if (old := self.tasks.get(task.number - _MAX_TASKS_KEPT)) and not old.busy:
            del self.tasks[old.number]
        for rank in run.ranks:
            self.ranks[rank].task = task
        return task, replace(run, cell=task.cell)

    def _check(self, run: Run) -> None:
        if max(run.ranks) >= len(self.ranks):
            raise SpmdError(
                "Nothing was run: the ranks were restarted. Run %allocate to re-attach."
            )
        if self.recovering and run.kind is not TaskKind.HEAL:
            raise SpmdError("Nothing was run: the process groups are being healed. Try again.")
        if dead := run.ranks & self.ranks_in(RankState.DEAD):
            raise SpmdError(f"Nothing was run: {self.explain_death(dead)}")
        if busy := {rank for rank in run.ranks if self.ranks[rank].task}:
            task = self.ranks[min(busy)].task
            assert task is not None
            work = "healing" if task.kind is TaskKind.HEAL else f"cell {task.cell}"
            raise SpmdError(
                f"Nothing was run: {work} is still running on {name_ranks(busy)}. "
                "%spmd_status shows where. To interrupt it, run "
                "`import jupyter_spmd; jupyter_spmd.current().interrupt()`. "
                "%spmd_restart ends it for certain, with the variables."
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
        alive = self.alive
        rescue = f"The others keep their variables and run ranks={format_ranks(alive)} cells. "
        return (
            f"{name_ranks(dead)} died (rank {min(dead)} {failure.summary}). "
            f"{rescue if alive else ''}%spmd_restart gives fresh ranks."
        )

    def _root_cause(self) -> Ranks:
        failures = [
            (BLAME.index(rank.outcome), rank.failure.time, at)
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
        task = self.tasks.get(event.task)
        if task and isinstance(event, events.Text | events.Display | events.Answered):
            task.heard_at, task.silence_explained = time.monotonic(), 0.0
        match event:
            case events.InterruptSent() if task:
                task.interrupted = True
            case events.Waiting() if task:
                for number in task.busy:
                    self.ranks[number].waiting = number in event.ranks
            case events.Recovering() | events.Recovered() if task:
                task.recovering = isinstance(event, events.Recovering)
                self.recovering = task if task.recovering else None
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
                if event.state is not RankState.DONE:
                    rank.task.troubled = True
                    cause = event.failure.summary if event.failure else event.state.value
                    rank.task.problem = rank.task.problem or f"on rank {number}, {cause}"
            rank.task, rank.prompting, rank.waiting = None, False, False

    def _die(self, event: events.Died) -> list[events.Event]:
        failure = Failure(event.cause, "\n    ".join((event.cause, *event.stack)))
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
