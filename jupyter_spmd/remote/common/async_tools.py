"""Running coroutines side by side until it is time to stop."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

Spawn = Callable[[Coroutine[Any, Any, None]], None]


async def wait_at_most(
    seconds: float | None, changed: asyncio.Event, done: Callable[[], object]
) -> None:
    async def until_done() -> None:
        while not done():
            changed.clear()
            await changed.wait()

    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(until_done(), seconds)


@asynccontextmanager
async def running_until(stop: asyncio.Event) -> AsyncIterator[Spawn]:
    """Leaving the block waits for `stop`, then cancels all that was spawned.

    A coroutine that raises sets `stop`: a process that is half alive would look like a hang.
    """
    tasks: set[asyncio.Task[None]] = set()

    def finished(task: asyncio.Task[None]) -> None:
        tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(error)
            stop.set()

    def spawn(coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(coroutine)
        tasks.add(task)
        task.add_done_callback(finished)

    yield spawn
    await stop.wait()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
