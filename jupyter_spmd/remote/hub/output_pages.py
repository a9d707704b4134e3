"""Journalling events, and sending a task's share of the journal to a notebook in pages.

Output and finishes are held first, until all ranks have said the same or no more are joining in. A
task's end, and any other event, sends them on at once.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...output.agreement import Agreement, Output
from ...protocol import events
from ...protocol.codec import encode
from ...protocol.errors import SpmdError
from ...protocol.messages import Page
from .journal import Journal
from .tasks import TaskRecord

_PAGE_BYTES = 2**18
_WINDOW_BYTES = 2**20  # sent for one request, so that no reply ever queues behind more
# An interrupted cell ends once the notebook has worked through what is on its way, so that is kept
# small while ranks print. Text counts once for each of its ranks, as that is what it costs there.
_LIVE_WINDOW_BYTES = 2**18
_UNSENT_BYTES = 2**17
_READER_PATIENCE_S = 2.0  # a reader that is silent for this long stops slowing the ranks
_BUSY_READER_PATIENCE_S = 5.0  # one that has just been sent a whole window
_HOLD_S = 0.04  # longer than an agent holds them
_LONGER_PER_NODE_S = 0.002  # at most, while ranks are still joining in
_LONGEST_HOLD_S = 1.0
_HELD_BYTES = 2**18
_QUICK_S = 0.05  # a task that ends this soon takes a single page

_MILESTONES = (events.Started, events.Finished, events.Recovering, events.Recovered)

SendPage = Callable[[Page, bytes], bool]


class _Starter(NamedTuple):
    """The notebook that has just started a task, and has been sent nothing yet."""

    task: TaskRecord
    send: SendPage
    follow: Callable[[], None]
    timer: asyncio.TimerHandle


class OutputPager:
    """Owns the events that are held back for merging, and each task's span. On the hub's loop."""

    def __init__(self, journal: Journal, nodes: int = 1) -> None:
        self._journal = journal
        self._held = Agreement()
        self._held_tasks: dict[int, TaskRecord] = {}
        self._longest_hold = min(_LONGEST_HOLD_S, _HOLD_S + nodes * _LONGER_PER_NODE_S)
        self._timer: asyncio.Handle | None = None
        self._starter: _Starter | None = None
        self._began = time.monotonic()
        self._warned = False
        self._read_to = 0
        self._reader_due = 0.0
        self._copies: deque[tuple[int, int]] = deque(maxlen=256)  # unsent: position, and bytes
        self._progress = asyncio.Event()

    def record(self, event: events.Event, task: TaskRecord | None) -> None:
        if isinstance(event, events.Text | events.Display):
            event = replace(event, time=round(time.monotonic() - self._began, 2))
        if task and isinstance(event, Output | events.Finished):
            self._merge(event, task)
            if not task.busy:
                self._serve_starter()
        else:
            self.flush()
            self._write(event, task)
            self._serve_starter()
        # Afterwards, as what comes before a task's start is not sent with that task.
        if task and task.is_cell and task.busy and self._journal.problem and not self._warned:
            self._warned = True
            warning = (
                f"The output journal is no longer written: {self._journal.problem}. "
                "Cells are not affected, but %spmd_output has only recent output."
            )
            self.record(events.Notice(warning, task=task.number), task)

    def expect_quick(self, task: TaskRecord, send: SendPage, follow: Callable[[], None]) -> None:
        """Send the whole task at its end if that comes soon, and otherwise call `follow`."""
        self._serve_starter()
        timer = asyncio.get_running_loop().call_later(_QUICK_S, self._serve_starter)
        self._starter = _Starter(task, send, follow, timer)

    def _serve_starter(self) -> None:
        if not self._starter:
            return
        (task, send, follow, timer), self._starter = self._starter, None
        length = task.span.end - task.span.start
        if task.is_open or length > _PAGE_BYTES or task.span.start < self._journal.memory_start:
            follow()
        else:
            self._read_to = task.span.end
            self._copies.clear()
            send(
                Page(task.number, task.span.end, True, True),
                self._journal.recall(task.span.start, length),
            )
        timer.cancel()

    def _merge(self, event: Output | events.Finished, task: TaskRecord) -> None:
        self._held_tasks[task.number] = task
        agreed = self._held.add(event)
        if not task.busy or self._held.size > _HELD_BYTES:
            self.flush()
        elif task.busy <= agreed:  # their finishes may have come too
            self._set_timer(0, self.flush)
        elif not self._timer:
            self._hold(time.monotonic() + self._longest_hold)

    def _hold(self, deadline: float) -> None:
        joins = self._held.joins

        def look() -> None:
            if self._held.joins > joins and time.monotonic() + _HOLD_S < deadline:
                self._hold(deadline)
            else:
                self.flush()

        self._set_timer(_HOLD_S, look)

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if tasks := self._held_tasks:
            self._held_tasks = {}
            for event in self._held.take():
                self._write(event, tasks[event.task])

    def _write(self, event: events.Event, task: TaskRecord | None) -> None:
        start = self._journal.end
        line = self._journal.append(event)
        if isinstance(event, events.Text) and len(event.ranks) > 1:
            self._copies.append((start, len(event.text) * (len(event.ranks) - 1)))
        if task:
            if isinstance(event, events.Started):
                task.span.start = start
                self._journal.trim()
            if isinstance(event, _MILESTONES):
                task.span.milestones.append(line)
            task.span.end = self._journal.end
            task.grown.set()

    async def send(self, task: TaskRecord, position: int, send: SendPage) -> None:
        """Send pages until the task has ended, the window is used up or the reader has gone."""
        position = max(position, task.span.start)
        budget = _LIVE_WINDOW_BYTES if task.busy else _WINDOW_BYTES
        while True:
            while position >= task.span.end and task.is_open:
                task.grown.clear()
                await task.grown.wait()
            lines = await self._journal.read(
                position, min(_PAGE_BYTES, max(1, task.span.end - position))
            )
            if lines is None:
                lines = self._bridge_gap(task, first=position == task.span.start)
                position = self._journal.memory_start
            else:
                position += len(lines)
            budget -= len(lines)
            while self._copies and self._copies[0][0] < position:
                start, copied = self._copies.popleft()
                budget -= copied if start >= position - len(lines) else 0
            caught_up = position >= task.span.end
            last = budget <= 0 or (caught_up and not task.is_open)
            patience = _BUSY_READER_PATIENCE_S if last and task.busy else _READER_PATIENCE_S
            self._read_to, self._reader_due = position, time.monotonic() + patience
            self._progress.set()
            if not send(Page(task.number, position, caught_up, last), lines) or last:
                return

    def _bridge_gap(self, task: TaskRecord, first: bool) -> bytes:
        """Text may be lost, but how the task ended never is."""
        cause = self._journal.problem or "the journal cannot be read"
        if not task.span.milestones:  # it is too old for that
            raise SpmdError(f"The output of {task.title} was not kept: {cause}.")
        notice = events.Notice(f"Some output was not kept: {cause}.", task=task.number)
        return b"".join([*task.span.milestones[0 if first else 1 :], encode(notice)])

    async def wait_for_reader(self) -> None:
        """Wait until the notebook has caught up, so that it is never far behind the ranks."""
        while self._journal.end - self._read_to + sum(n for _, n in self._copies) > _UNSENT_BYTES:
            patience = self._reader_due - time.monotonic()
            if patience <= 0:
                return
            self._progress.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._progress.wait(), patience)
