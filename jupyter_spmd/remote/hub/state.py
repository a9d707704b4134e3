"""The hub's knowledge of ranks and tasks, and the only code that changes it. It does no I/O."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from ...output.late import LateOutput
from ...protocol import events
from ...protocol.errors import EarlierFailure
from ...protocol.events import Event, Failure, Finished, RankState, TaskKind
from ...protocol.messages import Run
from ...protocol.ranks import Ranks, ranks_by_value
from . import refusals
from .rank_set import Life, RankRecord, RankSet
from .tasks import TaskRecord, Tasks


class HubState:
    """Owns the rank sets and the tasks. Events go in, and what is to be journalled comes out.

    `Core` feeds it, on the hub's loop. `needs_recovery` is asked when a task has ended on
    the notebook's ranks, since only recovery knows how their process groups stand.
    """

    def __init__(
        self,
        nodes: int,
        procs: int,
        needs_recovery: Callable[[RankSet, TaskRecord], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._needs_recovery, self._clock = needs_recovery, clock
        self._launches = itertools.count(1)
        self.notebook = RankSet(next(self._launches), nodes, procs, is_script=False)
        self.script: RankSet | None = None
        self.tasks = Tasks()
        self._late = LateOutput()
        self._unwatched: dict[int, TaskRecord] = {}  # background cells whose end nobody has seen

    @property
    def rank_sets(self) -> list[RankSet]:
        return [self.notebook, self.script] if self.script else [self.notebook]

    @property
    def current(self) -> RankSet:
        """The one that ran last, which the debugger and the status are about."""
        return self.script or self.notebook

    def add_rank_set(self, nodes: int, procs: int, is_script: bool) -> RankSet:
        """The one whose place it takes has to be retired first."""
        rank_set = RankSet(next(self._launches), nodes, procs, is_script)
        if is_script:
            self.script = rank_set
        else:
            rank_set.can_resume, self.notebook = self.notebook.can_resume, rank_set
            self._unwatched.clear()
        return rank_set

    def replace_ranks(self, ranks: Ranks) -> None:
        """Some of the notebook's, which run nothing, get a new incarnation."""
        incarnation = next(self._launches)
        for rank in ranks:
            self.notebook.ranks[rank] = RankRecord(incarnation)
        self.notebook.dead -= ranks

    def note_snapshot(self, exists: bool) -> None:
        self.notebook.can_resume = exists

    def mark_ready(self, rank_set: RankSet) -> None:
        if rank_set.life is Life.STARTING:
            rank_set.life = Life.READY

    def retire(self, rank_set: RankSet) -> list[Event]:
        """Returns the events that end its ranks and their tasks, which have yet to be applied."""
        rank_set.life = Life.RETIRED
        if rank_set is self.script:
            self.script = None
        ending: list[Event] = [events.Died(events.RESTARTED, ranks=rank_set.alive)]
        if rank_set.recovering:
            ending.append(events.Recovered((), task=rank_set.recovering.number))
        return ending

    def begin(self, rank_set: RankSet, run: Run) -> TaskRecord:
        """Start a task on all of the ranks that it asks for, or refuse it."""
        refusals.check_ready(rank_set)
        if run.work.kind is not TaskKind.HEAL:
            refusals.check_not_recovering(rank_set)
        refusals.check_alive(rank_set, run.ranks)
        refusals.check_no_visit(rank_set, run.ranks)
        hosting = run.ranks if run.at_once else run.ranks & rank_set.between_steps.keys()
        refusals.check_free(rank_set, run.ranks - hosting)
        task = self.tasks.add(run.work.kind, run.cell, run.ranks, run.kernel)
        task.began_at = task.heard_at = self._clock()
        if any(rank_set.ranks[rank].task for rank in hosting):
            task.is_visit, rank_set.visits[task.number] = True, task
            return task
        rank_set.running[task.number], rank_set.has_run = task, True
        for rank in run.ranks:
            rank_set.ranks[rank].task = task
        if run.background:
            self._unwatched[task.number], task.is_background = task, True
        return task

    def check_nothing_unseen(self) -> None:
        """Refuse once for each cell that has gone wrong since the user last heard of it."""
        for task in list(self._unwatched.values()):
            if not task.is_open:
                del self._unwatched[task.number]
            if task.alarming:
                task.alarming, task.reported = False, True
                reason = f"Nothing was run, because {task.title} went wrong in the background."
                raise EarlierFailure(reason, task.number)

    def leave_unwatched(self, number: int) -> None:
        """Treat a cell that the user has stopped waiting for as one in the background."""
        task = self.tasks.get(number)
        is_hosts = task and task.is_cell and not task.is_visit
        if task and is_hosts and not self.script and number not in self._unwatched:
            self._unwatched[number], task.is_background = task, True
            if task.is_open:  # the user has seen what went wrong so far
                task.alarming = False

    def acknowledge(self, task: int) -> None:
        self._unwatched.pop(task, None)

    def acknowledge_all(self) -> None:
        self._unwatched.clear()

    def note_interrupted_by_hub(self, task: TaskRecord) -> None:
        """The hub has interrupted a script's ranks itself, because one of them has failed."""
        task.interrupted_by_hub = True

    def apply(self, event: Event, rank_set: RankSet) -> list[Event]:
        """Take note of an event of these ranks. Returns what to journal for it."""
        if isinstance(event, events.Died):
            return self._die(event, rank_set)
        if not (task := self.tasks.get(event.task)):
            return [event]
        if isinstance(event, events.Text | events.Display | events.Answered):
            task.heard_at = self._clock()
        match event:
            case events.Text() | events.Display() if task.kind is TaskKind.CALL or not task.is_open:
                return self._between_cells(event, task, rank_set)
            case Finished():
                return self._finish(event, task, rank_set)
            case events.Started(kind=TaskKind.CELL) if late := self._late.take():
                return [event, events.Notice(late, aside=True, task=event.task)]
            case events.PausedAtStep():
                rank_set.between_steps |= dict.fromkeys(event.ranks & task.busy, event.step)
            case events.Resumed():
                rank_set.between_steps.clear()
            case events.InterruptSent():
                task.requests += not event.was_put_off
                task.interrupts += not event.is_put_off
                if not task.busy:  # it can end the wait for the GPU, but the cell had ended
                    return []
            case events.Waiting():
                for number in task.busy:
                    rank_set.ranks[number].waiting = number in event.ranks
            case events.Recovering():
                task.recovering, rank_set.recovering = True, task
            case events.Recovered():
                task.recovering, rank_set.recovering = False, None
                task.alarming |= event.is_alarming
            case events.Stuck():
                task.troubled = True
                task.alarming |= not task.expects_releases
            case events.Prompted() | events.Answered():
                prompt = event if isinstance(event, events.Prompted) else None
                for rank in map(rank_set.ranks.__getitem__, ranks := event.ranks & task.busy):
                    rank.prompt, rank.waiting = prompt, False
                _mark(rank_set.prompting, ranks, prompt is not None)
            case events.DebuggerOpened() | events.DebuggerClosed():
                stop = event if isinstance(event, events.DebuggerOpened) else None
                for rank in map(rank_set.ranks.__getitem__, ranks := event.ranks & task.busy):
                    rank.stop, rank.prompt = stop, None
                _mark(rank_set.in_debugger, ranks, stop is not None)
                rank_set.prompting -= ranks
        return [event]

    def _between_cells(
        self, event: events.Text | events.Display, task: TaskRecord, rank_set: RankSet
    ) -> list[Event]:
        """Such output belongs to each rank's last cell, even if a call has come since."""
        last = {
            r: task.number if task.is_cell else rank_set.ranks[r].last_task for r in event.ranks
        }
        parts = [
            replace(event, task=n, ranks=frozenset(r)) for n, r in ranks_by_value(last).items()
        ]
        for part in parts:
            if cell := self.tasks.get(part.task):
                self._late.add(part, cell.cell)
        return [*parts]

    def _finish(self, event: Finished, task: TaskRecord, rank_set: RankSet) -> list[Event]:
        # A rank's last word may come after the news of its death, which has then ended its task.
        if not (ranks := event.ranks & task.busy):
            return []
        if len(ranks) < len(event.ranks):
            event = replace(event, ranks=ranks)
        if task.is_visit:
            task.busy -= ranks
            if not task.busy:
                del rank_set.visits[task.number]
            return [event]
        if task.interrupted_by_hub and event.state is RankState.INTERRUPTED:
            event = _stopped_for_a_peer(event)
        state, failure, is_cell = event.state, event.failure, task.is_cell
        for rank in map(rank_set.ranks.__getitem__, ranks):
            if is_cell:
                rank.outcome, rank.failure, rank.last_task = state, failure, task.number
            rank.task, rank.prompt, rank.stop, rank.waiting = None, None, None, False
        for marked in (task.busy, rank_set.prompting, rank_set.in_debugger):
            marked.difference_update(ranks)
        for paused in ranks & rank_set.between_steps.keys():
            del rank_set.between_steps[paused]
        if state is not RankState.DONE:
            was_stopped = state in (RankState.INTERRUPTED, RankState.RELEASED)
            task.troubled = True
            task.alarming |= not (was_stopped and task.expects_releases)
            cause = failure.summary if failure else state.value
            task.problem = task.problem or f"on rank {min(ranks)}, {cause}"
        if task.busy:
            return [event]
        task.busy.clear()  # an emptied set keeps its memory
        del rank_set.running[task.number]
        if self._can_recover(rank_set, task) and self._needs_recovery(rank_set, task):
            # It goes first, or a reader of the last finish would take the task to have ended.
            return [*self.apply(events.Recovering(task=task.number), rank_set), event]
        return [event]

    def _can_recover(self, rank_set: RankSet, ended: TaskRecord) -> bool:
        """A script's ranks are released, but never healed."""
        is_idle = not (rank_set.recovering or ended.kind is TaskKind.HEAL)
        return is_idle and rank_set.life is Life.READY and not rank_set.is_script

    def _die(self, event: events.Died, rank_set: RankSet) -> list[Event]:
        failure = Failure(event.cause, "\n    ".join((event.cause, *event.stack)))
        dying = event.ranks - rank_set.dead
        rank_set.dead |= dying
        # In the journal, a death with no task is one of the notebook's ranks.
        entries: list[Event] = [] if rank_set.is_script else [replace(event, task=0)]
        for task in [*rank_set.visits.values(), *rank_set.running_tasks()]:
            finished = Finished(
                RankState.DEAD,
                failure,
                can_resume=rank_set.can_resume,
                task=task.number,
                ranks=dying,
            )
            entries += self._finish(finished, task, rank_set)
        for rank in dying:
            incarnation = rank_set.ranks[rank].incarnation
            rank_set.ranks[rank] = RankRecord(incarnation, RankState.DEAD, failure)
        return entries


def _mark(marked: set[int], ranks: Ranks, is_so: bool) -> None:
    (marked.update if is_so else marked.difference_update)(ranks)


def _stopped_for_a_peer(event: Finished) -> Finished:
    """These ranks heard an interrupt, but it was not the user's."""
    failure = event.failure or Failure("")
    summary = f"was stopped {failure.where}".strip() + ", as the script had failed"
    return replace(event, state=RankState.RELEASED, failure=replace(failure, summary=summary))
