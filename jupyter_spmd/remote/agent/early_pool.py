"""An engine pool whose first fork server was started before there was a loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import subprocess
import threading
from typing import Any, cast

from ..common.socketpair import AsyncChannel
from .early_start import EarlyForkServer
from .engine_pool import EnginePool


class EarlyPool(EnginePool):
    def __init__(self, early: EarlyForkServer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._early: EarlyForkServer | None = early

    async def _start_fork_server(self, env: dict[str, str]) -> None:
        early, self._early = self._early, None
        if not early:
            return await super()._start_fork_server(env)
        self._channel, self._handover = AsyncChannel(self._on_fork_server_frame), early.handover
        self._fork_server = cast(asyncio.subprocess.Process, _Awaitable(early.process))
        await self._channel.adopt(early.channel)
        self._spawn(self._watch(self._fork_server))


class _Awaitable:
    """As much of asyncio's process as an engine pool uses."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.pid = process.pid
        self._code: concurrent.futures.Future[int] = concurrent.futures.Future()
        self._code.set_running_or_notify_cancel()  # so that no waiter's end cancels it
        threading.Thread(target=lambda: self._code.set_result(process.wait()), daemon=True).start()

    async def wait(self) -> int:
        return await asyncio.wrap_future(self._code)
