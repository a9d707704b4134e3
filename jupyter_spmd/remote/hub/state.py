"""The hub's knowledge of ranks and tasks. It does no I/O.

An event costs no more than its own ranks do, or a cell would cost nodes times ranks.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from ...output.late import LateOutput
from ...output.wording import CHECKING_GROUPS
from ...protocol import events
from ...protocol.errors import Code, SpmdError
from ...protocol.events import BLAME, Failure, Finished, RankState, TaskKind
from ...protocol.messages import Run
from ...protocol.ranks import Ranks, format_ranks, name_ranks, ranks_by_value
from .tasks import TaskRecord, Tasks

_DEBUGGABLE = (RankState.FAILED, RankState.INTERRUPTED, RankState.RELEASED)


@dataclass(slots=True)
class RankRecord:
    outcome: RankState = RankState.IDLE  # of its last cell, which a pull or pdb does not change
    failure: Failure | None = None
    last_task: int = 0  # that cell's
    task: TaskRecord | None = None
    prompt: events.Prompted | None = None
    stop: events.DebuggerOpened | None = None
    waiting: bool = False

    @property
    def state(self) -> RankState:
        if self.task is None:
            return self.outcome
        if self.prompt:
            return RankState.PAUSED
        return RankState.WAITING if self.waiting else RankState.RUNNING


class HubState:
    def __init__(self, size: int) -> None:
        self._cast([RankRecord() for _ in range(size)])
        self.aside: list[RankRecord] = []  # the notebook's ranks, while `ranks` are a script's
        self.tasks = Tasks()
        self._late = LateOutput()
        self.recovering: TaskRecord | None = None
        self._unwatched: dict[int, TaskRecord] = {}  # background cells whose end nobody has seen

    def renew(self, size: int) -> None:
        self._cast([RankRecord() for _ in range(size)])
        self._unwatched.clear()

    def set_aside(self, size: int) -> None:
        self.aside = self.ranks
        self._cast([RankRecord() for _ in range(size)])

    def take_back(self) -> None:
        self._cast(self.aside)
        self.aside = []

    def _cast(self, ranks: list[RankRecord]) -> None:
        """They are all idle or dead."""
        self.ranks = ranks
        self._dead = {at for at, rank in enumerate(ranks) if rank.outcome is RankState.DEAD}
        self._running: dict[int, TaskRecord] = {}
        self._prompting: set[int] = set()
        self._stopped: set[int] = set()

    def ranks_in(self, *states: RankState) -> Ranks:
        return frozenset(at for at, rank in enumerate(self.ranks) if rank.state in states)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def is_at_work(self) -> bool:
        """Whether any rank runs, as opposed to being at a prompt or waiting for one that is."""
        return self.busy and any(rank.state is RankState.RUNNING for rank in self.ranks)

    @property
    def prompting(self) -> Ranks:
        return frozenset(self._prompting)

    @property
    def paused(self) -> bool:
        """Whether any rank is at a prompt, or is running a command for its debugger."""
        return bool(self._prompting or self._stopped)

    @property
    def alive(self) -> Ranks:
        return frozenset(range(len(self.ranks))) - self._dead

    def running_tasks(self) -> list[TaskRecord]:
        return list(self._running.values())

    def begin(self, run: Run) -> tuple[TaskRecord, Run]:
        """Start a task on all of the ranks that it asks for, or refuse it."""
        self._check(run)
        task = self.tasks.add(run.work.kind, run.cell, run.ranks)
        self._running[task.number] = task
        for rank in run.ranks:
            self.ranks[rank].task = task
        if run.background:
            self._unwatched[task.number] = task
        return task, run if run.cell else replace(run, cell=task.cell)

    def take_unseen_failure(self) -> TaskRecord | None:
        """A background cell that has gone wrong since the user last heard of it."""
        for task in list(self._unwatched.values()):
            if not task.is_open:
                del self._unwatched[task.number]
            if task.alarming:
                task.alarming, task.reported = False, True
                return task
        return None

    def leave_unwatched(self, number: int) -> None:
        """Treat a cell that the user has stopped waiting for as one in the background."""
        task = self.tasks.get(number)
        if task and task.is_cell and not self.aside and number not in self._unwatched:
            self._unwatched[number] = task
            if task.is_open:  # the user has seen what went wrong so far
                task.alarming = False

    def acknowledge(self, task: int) -> None:
        self._unwatched.pop(task, None)

    def check_alive(self, ranks: Ranks) -> None:
        if max(ranks) >= len(self.ranks):
            if self.aside:
                raise SpmdError(f"The script has only {name_ranks(range(len(self.ranks)))}.")
            raise SpmdError(
                "Nothing was run: the ranks were restarted. Run %allocate to re-attach."
            )
        if dead := ranks & self._dead:
            raise SpmdError(f"Nothing was run: {self.explain_death(dead)}")

    def _check(self, run: Run) -> None:
        if run.work.kind is not TaskKind.HEAL:
            self._check_not_recovering()
        self.check_alive(run.ranks)
        self._check_free(run.ranks)

    def check_idle(self) -> None:
        self._check_not_recovering()
        self._check_free(frozenset(range(len(self.ranks))))

    def _check_not_recovering(self) -> None:
        if self.recovering:
            raise SpmdError(f"Nothing was run yet. {CHECKING_GROUPS} Try again in a moment.")

    def _check_free(self, ranks: Ranks) -> None:
        if self.busy and (busy := {rank for rank in ranks if self.ranks[rank].task}):
            task = self.ranks[min(busy)].task
            assert task is not None
            raise SpmdError(
                f"Nothing was run: {task.title} is still running on {name_ranks(task.busy)}. "
                f"{self._way_out(task)}",
                code=Code.BUSY,
            )

    def _way_out(self, task: TaskRecord) -> str:
        if task.kind is TaskKind.DEBUG:
            return "Leave it with q."
        if self.aside and task.interrupted:
            return "%spmd_interrupt kills the script, and the notebook's variables stay."
        if task.kind is not TaskKind.CELL or task.interrupted:
            return (
                f"{self.explain_pause(task)} %spmd_status shows where. If it never ends, "
                "%spmd_restart gives fresh ranks, without the variables."
            ).lstrip()
        return (
            f"{self.explain_pause(task)} `%spmd_output cell={task.cell}` follows it, and "
            "%spmd_interrupt interrupts it."
        ).lstrip()

    def explain_pause(self, task: TaskRecord) -> str:
        prompting = self.prompting & task.busy if task.kind is TaskKind.CELL else frozenset()
        if stopped := [rank for rank in prompting if self.ranks[rank].stop]:
            return (
                f"`%debug_rank {min(stopped)}` opens pdb, which has stopped {name_ranks(stopped)}."
            )
        if prompting:
            return f"Input is wanted on {name_ranks(prompting)}: %spmd_output asks for it."
        return ""

    def explain_death(self, dead: Ranks) -> str:
        failure = self.ranks[min(dead)].failure
        assert failure is not None
        alive, first = self.alive, f"rank {min(dead)}" if len(dead) > 1 else "it"
        rescue = f"The others keep their variables and run ranks={format_ranks(alive)} cells. "
        return (
            f"{name_ranks(dead)} died ({first} {failure.summary}). "
            f"{rescue if alive else ''}%spmd_restart gives fresh ranks."
        )

    def root_cause(self) -> int | None:
        failures = [
            (-rank.last_task, BLAME.index(rank.outcome), rank.failure.time, at)
            for at, rank in enumerate(self.ranks)
            if rank.state in _DEBUGGABLE and rank.failure
        ]
        return min(failures)[-1] if failures else None

    def post_mortem_ranks(self, wanted: int) -> Ranks:
        """All that have a failure's frames, if the wanted one does."""
        failed = self.ranks_in(*_DEBUGGABLE)
        with_frames = frozenset(r for r in failed if (f := self.ranks[r].failure) and f.lines)
        if wanted in with_frames:
            return with_frames
        if wanted in failed and self.aside and (failure := self.ranks[wanted].failure):
            raise SpmdError(f"The script left no frames on rank {wanted}: {failure.summary}")
        if wanted in failed:
            raise SpmdError(
                "The cell ended before any of its code ran, or as it waited for the GPU after its "
                "last line, so there are no frames to debug."
            )
        hint = (
            f"That cell failed on {name_ranks(failed)}: try %debug_rank {self.root_cause()}."
            if self.root_cause() is not None
            else "A failure is kept until the next cell runs on that rank."
        )
        raise SpmdError(f"Rank {wanted} is idle, and its last cell did not fail. {hint}")

    def apply(self, event: events.Event) -> list[events.Event]:
        """Take note of an event. Returns what to journal for it."""
        task = self.tasks.get(event.task)
        if task and isinstance(event, events.Text | events.Display | events.Answered):
            task.heard_at, task.silence_explained = time.monotonic(), 0.0
        match event:
            case events.Text() | events.Display() if task and (
                task.kind is TaskKind.CALL or not task.is_open
            ):
                return self._between_cells(event, task)
            case events.Started(kind=TaskKind.CELL) if late := self._late.take():
                return [event, events.Notice(late, aside=True, task=event.task)]
            case events.InterruptSent() if task:
                task.interrupts += 1
            case events.Waiting() if task:
                for number in task.busy:
                    self.ranks[number].waiting = number in event.ranks
            case events.Recovering() | events.Recovered() if task:
                task.recovering = isinstance(event, events.Recovering)
                self.recovering = task if task.recovering else None
            case events.Stuck() if task:
                task.alarming |= not task.expects_releases
            case events.Prompted() | events.Answered() if task:
                for rank in map(self.ranks.__getitem__, event.ranks & task.busy):
                    rank.prompt = event if isinstance(event, events.Prompted) else None
                    rank.waiting = False
                _mark(self._prompting, event.ranks & task.busy, isinstance(event, events.Prompted))
            case events.DebuggerOpened() | events.DebuggerClosed() if task:
                for rank in map(self.ranks.__getitem__, event.ranks & task.busy):
                    rank.stop = event if isinstance(event, events.DebuggerOpened) else None
                    rank.prompt = None
                opened = isinstance(event, events.DebuggerOpened)
                _mark(self._stopped, event.ranks & task.busy, opened)
                self._prompting -= event.ranks & task.busy
            case Finished():
                # Its last word may come after the news of its death, which has then ended the task.
                if not self._dead.isdisjoint(event.ranks):
                    event = replace(event, ranks=event.ranks - self._dead)
                self._finish(event)
            case events.Died() if self.aside:  # a script's ranks only ever finish
                for number in event.ranks:
                    if self.aside[number].state is not RankState.DEAD:
                        self.aside[number] = RankRecord(RankState.DEAD, _failure_of(event))
                return [replace(event, task=0)]
            case events.Died():
                return self._die(event)
        return [event]

    def _between_cells(
        self, event: events.Text | events.Display, task: TaskRecord
    ) -> list[events.Event]:
        """It belongs to each rank's last cell, even if a pull or a healing has come since."""
        ranks = self.aside or self.ranks
        last = {r: task.number if task.is_cell else ranks[r].last_task for r in event.ranks}
        parts = [
            replace(event, task=n, ranks=frozenset(r)) for n, r in ranks_by_value(last).items()
        ]
        for part in parts:
            if cell := self.tasks.get(part.task):
                self._late.add(part, cell.cell)
        return [*parts]

    def _finish(self, event: Finished) -> None:
        state, failure, went_well = event.state, event.failure, event.state is RankState.DONE
        cell = TaskKind.CELL
        for number in event.ranks:
            rank = self.ranks[number]
            if task := rank.task:
                if task.kind is cell:
                    rank.outcome, rank.failure, rank.last_task = state, failure, task.number
                task.busy.discard(number)
                if not task.busy:
                    task.busy.clear()  # an emptied set keeps its memory
                    del self._running[task.number]
                if not went_well:
                    task.troubled = True
                    stopped = state in (RankState.INTERRUPTED, RankState.RELEASED)
                    task.alarming |= not (stopped and task.expects_releases)
                    cause = failure.summary if failure else state.value
                    task.problem = task.problem or f"on rank {number}, {cause}"
                    if rank.outcome is RankState.DEAD:
                        self._dead.add(number)
            rank.task, rank.prompt, rank.stop, rank.waiting = None, None, None, False
        self._prompting -= event.ranks
        self._stopped -= event.ranks

    def _die(self, event: events.Died) -> list[events.Event]:
        failure = _failure_of(event)
        dying = event.ranks - self._dead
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
        self._dead |= dying
        return [replace(event, task=0), *finishes]


def _mark(marked: set[int], ranks: Ranks, is_so: bool) -> None:
    (marked.update if is_so else marked.difference_update)(ranks)


def _failure_of(death: events.Died) -> Failure:
    return Failure(death.cause, "\n    ".join((death.cause, *death.stack)))
