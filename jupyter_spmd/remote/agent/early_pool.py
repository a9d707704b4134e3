"""A crew whose first template was started before there was a loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import subprocess
import threading
from typing import Any, cast

from ..common.socketpair import AsyncChannel
from .early_start import EarlyTemplate
from .engine_pool import Crew


class EarlyCrew(Crew):
    def __init__(self, early: EarlyTemplate, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._early: EarlyTemplate | None = early

    async def _start_template(self, env: dict[str, str]) -> None:
        early, self._early = self._early, None
        if not early:
            return await super()._start_template(env)
        self._channel, self._handover = AsyncChannel(self._on_template_frame), early.handover
        self._template = cast(asyncio.subprocess.Process, _Awaitable(early.process))
        await self._channel.adopt(early.channel)
        self._spawn(self._watch(self._template))


class _Awaitable:
    """As much of asyncio's process as a crew uses."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.pid = process.pid
        self._code: concurrent.futures.Future[int] = concurrent.futures.Future()
        self._code.set_running_or_notify_cancel()  # so that no waiter's end cancels it
        threading.Thread(target=lambda: self._code.set_result(process.wait()), daemon=True).start()

    async def wait(self) -> int:
        return await asyncio.wrap_future(self._code)
