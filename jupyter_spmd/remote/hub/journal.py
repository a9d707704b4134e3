"""The numbered record of all events: recent ones in memory, all of them on disk.

A position is a byte offset into the file. A thread does the writing, so that a full or stalled
disk never holds up the hub.
"""

from __future__ import annotations

import asyncio
import os
import queue
import threading
from pathlib import Path

from ...output.wording import size
from ...protocol.codec import Message, encode
from ...protocol.events import JOURNAL_VERSION, JournalHeader

MAX_FILE_BYTES = 512 * 2**20
MEMORY_BYTES = 32 * 2**20
_MEMORY_BYTES_BETWEEN_TASKS = 2**17
_WRITE_GAP_S = 0.05  # so that a stream of events wakes the thread now and then, and not for each
_DISK_TIMEOUT_S = 5


class Journal:
    """Owns the file and the recent events. The hub's loop calls it, and its own thread writes."""

    def __init__(
        self, path: Path, file_limit: int = MAX_FILE_BYTES, memory_limit: int = MEMORY_BYTES
    ) -> None:
        self._path, self._file_limit, self._memory_limit = path, file_limit, memory_limit
        self._recent = bytearray()
        self.memory_start = 0
        self._written = 0
        self._count = 0
        self.problem: str | None = None  # why the file is no longer being written
        self._unwritten: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_all, name="journal", daemon=True)
        self._writer.start()
        self.append(JournalHeader(JOURNAL_VERSION))

    @property
    def end(self) -> int:
        return self.memory_start + len(self._recent)

    def append(self, event: Message) -> bytes:
        line = encode(event, self._count)
        self._count += 1
        if len(self._recent) > self._memory_limit:
            self._drop_before(self.end - self._memory_limit // 2)
        self._recent += line
        if self.problem is None:
            if self.end > self._file_limit:
                self.problem = f"it has reached its limit of {size(self._file_limit)}"
            elif self.end - self._written > 2 * self._memory_limit:
                self.problem = "the disk is not keeping up"
            else:
                self._unwritten.put(line)
        return line

    def trim(self) -> None:
        """Give back the memory of what is on disk. A reader is likely to want only the latest."""
        if self._written - self.memory_start > 2 * _MEMORY_BYTES_BETWEEN_TASKS:
            self._drop_before(self._written - _MEMORY_BYTES_BETWEEN_TASKS)

    def _drop_before(self, position: int) -> None:
        dropped = self._recent.index(b"\n", position - self.memory_start) + 1
        del self._recent[:dropped]
        self.memory_start += dropped

    def recall(self, position: int, limit: int) -> bytes:
        """As `read`, for what is still in memory."""
        start = position - self.memory_start
        end = self._recent.find(b"\n", start + limit - 1) + 1 or len(self._recent)
        return bytes(self._recent[start:end])

    async def read(self, position: int, limit: int) -> bytes | None:
        """Whole lines from `position`, about `limit` bytes of them. None if they were not kept."""
        if position >= self.memory_start:
            return self.recall(position, limit)
        if position >= self._written:
            return None
        try:
            reading = asyncio.to_thread(self._read_file, position, limit)
            return await asyncio.wait_for(reading, _DISK_TIMEOUT_S) or None
        except (OSError, asyncio.TimeoutError):
            return None

    def close(self) -> None:
        self._unwritten.put(None)
        self._closing.set()
        self._writer.join(_DISK_TIMEOUT_S)

    def _read_file(self, position: int, limit: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(position)
            lines = file.read(limit - 1) + file.readline()
        return lines[: lines.rfind(b"\n") + 1]

    def _write_all(self) -> None:
        try:
            with open(
                self._path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                lines: list[bytes | None] = []
                while None not in lines:
                    lines = [self._unwritten.get()]
                    lines += [self._unwritten.get() for _ in range(self._unwritten.qsize())]
                    written = file.write(b"".join(filter(None, lines)))
                    file.flush()
                    self._written += written
                    self._closing.wait(_WRITE_GAP_S)
        except OSError as error:
            self.problem = error.strerror or str(error)
