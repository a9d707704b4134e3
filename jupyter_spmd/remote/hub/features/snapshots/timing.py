"""When snapshots are due: every so often, before the time limit, and as the job ends."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time

from .....protocol import records
from ....common.allocation_folder import Folder
from ....common.async_tools import wait_at_most
from ....messages.loops import STEP_PATIENCE_S
from .taking import Taker
from .writing import Writer

_TICK_S = 0.5
_READ_EVERY_S = 5
_GUESSED_BYTES_PER_S = 100e6  # until a write has been timed
_LEAST_MARGIN_S = 5
_MARGIN_S = 30


def lead_time(limit: float, taking: float, writing: float) -> float:
    """How long before the limit the last one is asked for.

    An earlier write may have to end first, and both may be slower than the last was. The margin
    shrinks to keep it in the job's last quarter.
    """
    needed = 2 * taking + 3 * writing + _LEAST_MARGIN_S
    return max(needed, min(needed + _MARGIN_S, limit / 4))


class Timing:
    """Owns the job's deadline, as its script last wrote it down. On the hub's loop."""

    def __init__(self, taker: Taker, writer: Writer, folder: Folder) -> None:
        self._taker, self._writer, self._folder = taker, writer, folder
        self._start, self._end, self._read_at = 0.0, math.inf, -math.inf
        self._served = math.nan  # the deadline that has had its last snapshot

    async def run(self) -> None:
        taker = self._taker
        while True:
            await wait_at_most(None, taker.changed, lambda: taker.order)
            await asyncio.sleep(_TICK_S)
            if time.monotonic() > self._read_at + _READ_EVERY_S:
                await asyncio.to_thread(self._read_deadline)
            is_last = self._served != self._end and time.time() >= self._end - self._lead()
            if (is_last or taker.is_due) and await taker.book() and is_last:
                self._served = self._end

    def _read_deadline(self) -> None:
        self._read_at = time.monotonic()
        with contextlib.suppress(OSError, ValueError):  # there is none, or it is being written
            self._start, self._end = map(float, self._folder.read(records.DEADLINE).split())

    def _lead(self) -> float:
        size, taking = (it.size, it.seconds) if (it := self._taker.newest) else (0, 0.0)
        writing = self._writer.seconds or size / _GUESSED_BYTES_PER_S
        return lead_time(self._end - self._start, taking, writing)

    async def take_last(self) -> None:
        """The job is ending. SLURM's SIGKILL may come first, and then the one before stays."""
        taker, before = self._taker, self._taker.newest
        if await taker.book():
            patience = STEP_PATIENCE_S + 2 * (before.seconds if before else 0)
            await wait_at_most(
                patience, taker.changed, lambda: taker.newest is not before or not taker.host()
            )
        await self._writer.catch_up()
