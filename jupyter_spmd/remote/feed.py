"""Journalling events, and sending a task's share of the journal to a notebook in pages."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from ..protocol.codec import encode
from ..protocol.events import Display, Event, Finished, Notice, Recovered, Recovering, Started, Text
from ..protocol.messages import Page
from .journal import Journal
from .world import TaskRecord

_PAGE_BYTES = 2**18
_WINDOW_BYTES = 2**20  # sent for one request, so that no reply ever queues behind more
_READER_PATIENCE_S = 2.0  # a reader that is silent for this long stops slowing the ranks


class Feed:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._began = time.monotonic()
        self._warned = False
        self._read_to = 0
        self._read_at = 0.0
        self._progress = asyncio.Event()

    def record(self, event: Event, task: TaskRecord | None) -> None:
        if task and task.busy and self._journal.problem and not self._warned:
            self._warned = True
            warning = (
                f"The output journal is no longer written: {self._journal.problem}. "
                "Cells are not affected, but %spmd_output has only recent output."
            )
            self.record(Notice(warning, task=task.number), task)
        if isinstance(event, Text | Display):
            event = replace(event, time=round(time.monotonic() - self._began, 2))
        start = self._journal.end
        line = self._journal.append(event)
        if task:
            if isinstance(event, Started):
                task.start = start
            if isinstance(event, Started | Finished | Recovering | Recovered):
                task.milestones.append(line)
            task.end = self._journal.end
            task.grown.set()

    async def send(
        self, task: TaskRecord, position: int, send: Callable[[Page, bytes], bool]
    ) -> None:
        """Send pages until the task has ended, the window is used up or the reader has gone."""
        position, budget = max(position, task.start), _WINDOW_BYTES
        while True:
            while position >= task.end and task.is_open:
                task.grown.clear()
                await task.grown.wait()
            lines = await self._journal.read(
                position, min(_PAGE_BYTES, max(1, task.end - position))
            )
            if lines is None:
                lines = self._bridge_gap(task, first=position == task.start)
                position = self._journal.memory_start
            else:
                position += len(lines)
            budget -= len(lines)
            caught_up = position >= task.end
            last = budget <= 0 or (caught_up and not task.is_open)
            self._read_to, self._read_at = position, time.monotonic()
            self._progress.set()
            if not send(Page(task.number, position, caught_up, last), lines) or last:
                return

    def _bridge_gap(self, task: TaskRecord, first: bool) -> bytes:
        """Text may be lost, but how the task ended never is."""
        notice = Notice(
            f"Some output was not kept: {self._journal.problem or 'the journal cannot be read'}.",
            task=task.number,
        )
        return b"".join([*task.milestones[0 if first else 1 :], encode(notice)])

    async def wait_for_reader(self) -> None:
        """So that what a notebook shows is never far behind the ranks."""
        while self._journal.end - self._read_to > _WINDOW_BYTES:
            patience = self._read_at + _READER_PATIENCE_S - time.monotonic()
            if patience <= 0:
                return
            self._progress.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._progress.wait(), patience)
