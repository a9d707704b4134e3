"""Applying, journalling and publishing events, in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ...protocol.events import Event, Started
from ...protocol.messages import Run
from ...protocol.work import Script
from ..common.async_tools import Spawn
from ..messages.agents import Task
from .agents import Agents
from .output_pages import OutputPager
from .rank_set import RankSet
from .state import HubState
from .tasks import TaskRecord

Listener = Callable[[Event, RankSet], None]


class Core:
    """What every feature of the hub works with. All of it is used on the hub's loop.

    Each event is applied to the state, journalled, and then shown to the listeners. One that a
    listener emits waits in a queue until then, so that all of them see the same order.
    """

    def __init__(self, state: HubState, agents: Agents, pager: OutputPager, spawn: Spawn) -> None:
        self.state, self.agents, self.pager, self.spawn = state, agents, pager, spawn
        self.listeners: list[Listener] = []
        self._queue: deque[tuple[Event, RankSet]] = deque()

    def receive(self, event: Event, incarnation: int) -> None:
        """From an agent. What comes from a process that has since been replaced is dropped."""
        for rank_set in self.state.rank_sets:
            if ranks := rank_set.of_incarnation(event.ranks, incarnation):
                self.emit(event if ranks == event.ranks else replace(event, ranks=ranks), rank_set)

    def emit(self, event: Event, rank_set: RankSet) -> None:
        self._queue.append((event, rank_set))
        if len(self._queue) > 1:
            return
        try:
            while self._queue:
                self._handle(*self._queue[0])
                self._queue.popleft()
        finally:
            self._queue.clear()  # after an error, or no event would ever be handled again

    def _handle(self, event: Event, rank_set: RankSet) -> None:
        for entry in self.state.apply(event, rank_set):
            self.pager.record(entry, self.state.tasks.get(entry.task))
            for listener in self.listeners:
                listener(entry, rank_set)

    def start_task(self, rank_set: RankSet, run: Run) -> TaskRecord:
        task, work = self.state.begin(rank_set, run), run.work
        numbered = run if run.cell else replace(run, cell=task.cell)
        self.agents.send(rank_set, Task(task.number, numbered, is_visit=task.is_visit), run.ranks)
        what = work.kind, task.cell, work.source, isinstance(work, Script)
        self.emit(Started(*what, kernel=run.kernel, task=task.number, ranks=run.ranks), rank_set)
        return task

    def retire(self, rank_set: RankSet | None) -> None:
        if rank_set:
            for event in self.state.retire(rank_set):
                self.emit(event, rank_set)
