"""A node's fork server, and the engines and the store that it forks, as the agent holds them."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable

from ...protocol.codec import Frame, Message
from ...protocol.errors import SpmdError
from ...protocol.events import Event, Text
from ..common import processes
from ..common.async_tools import Spawn
from ..common.socketpair import AsyncChannel
from ..messages.node import EndChildren, EngineExited, ForkEngine, ForkStore, Warm
from .engine_handle import EngineHandle


class EnginePool:
    fork_server_role = "fork-server"
    handle_class: Callable[..., EngineHandle] = EngineHandle

    def __init__(
        self,
        node_name: str,
        engines: dict[int, EngineHandle],
        emit: Callable[[int, Event], None],
        relay: Callable[[Frame], None],
        spawn: Spawn,
    ) -> None:
        self._node_name, self.engines = node_name, engines
        self._emit, self._relay, self._spawn = emit, relay, spawn
        self._fork_server: asyncio.subprocess.Process | None = None
        self._warm: Warm | None = None
        self._launched = False
        self._problem = ""
        self._changed = asyncio.Event()

    async def warm_up(self, env: dict[str, str], cold: bool = False) -> Warm:
        """Afterwards there is a fork server, and nothing that it has forked."""
        if cold:
            await self.stop()
        self._dismiss_engines()
        self._warm, self._problem = None, ""
        if self._fork_server:
            self._channel.send(EndChildren())
        else:
            await self._start_fork_server(env)
        await self._until(lambda: self._warm)
        self._close_engines()
        assert self._warm is not None
        return self._warm

    def start_store(self, listener: int) -> None:
        self._fork(ForkStore(), [listener])

    async def launch(self, requests: Iterable[ForkEngine]) -> None:
        for request in requests:
            engine = self.handle_class(request.rank, self._on_event, self._relay, self._changed.set)
            self._fork(request, await engine.open())
            self.engines[request.rank] = engine
        await self._until(lambda: all(engine.pid for engine in self.engines.values()))
        self._launched = True

    async def stop(self) -> None:
        self._dismiss_engines()
        if fork_server := self._fork_server:
            self._let_go_of_fork_server()
            if self._warm is None:  # it is still importing, and would not notice
                processes.send_signal(fork_server.pid, signal.SIGTERM)
            await fork_server.wait()

    def _let_go_of_fork_server(self) -> None:
        self._fork_server = None
        self._channel.close()
        self._handover.close()

    def _close_engines(self) -> None:
        while self.engines:
            self.engines.popitem()[1].close()

    def _dismiss_engines(self) -> None:
        self._launched = False
        for engine in self.engines.values():
            engine.stop()

    async def _until(self, done: Callable[[], object]) -> None:
        while not done():
            if self._problem:
                raise SpmdError(self._problem)
            self._changed.clear()
            await self._changed.wait()

    async def _start_fork_server(self, env: dict[str, str]) -> None:
        self._channel = AsyncChannel(self._on_fork_server_frame)
        channel = await self._channel.open()
        self._handover, theirs = socket.socketpair()
        with channel, theirs:
            fds = (channel.fileno(), theirs.fileno())
            self._fork_server = await asyncio.create_subprocess_exec(
                *processes.command(self.fork_server_role, *fds),
                stdin=subprocess.DEVNULL,
                env=env,
                pass_fds=fds,
                start_new_session=True,
            )
        self._spawn(self._watch(self._fork_server))

    async def _watch(self, fork_server: asyncio.subprocess.Process) -> None:
        how = processes.describe_exit(await fork_server.wait())
        if fork_server is not self._fork_server:
            return
        # Its engines could carry on, but nothing would report their exits any more.
        for engine in self.engines.values():
            if engine.pid is not None:
                processes.send_signal(engine.pid, signal.SIGKILL)
                engine.died(f"was lost with its parent process, which {how} on {self._node_name}")
        self._problem = f"{sys.executable} {how} while importing torch and IPython."
        self._let_go_of_fork_server()
        self._changed.set()

    def _on_fork_server_frame(self, frame: Frame) -> None:
        match message := frame.message:
            case Warm():
                self._warm = message
            case EngineExited() if self._warm and message.rank in self.engines:
                cause = processes.describe_exit(message.code)
                self.engines[message.rank].died(f"{cause} on {self._node_name}", message.code)
                self._problem = f"rank {message.rank} {cause} as it started."
        self._changed.set()

    def _fork(self, request: Message, fds: list[int]) -> None:
        if self._fork_server:
            socket.send_fds(self._handover, [b"."], fds)
            self._channel.send(request)
        for fd in fds:
            os.close(fd)

    def _on_event(self, rank: int, event: Event) -> None:
        if self._launched:
            self._emit(rank, event)
        elif isinstance(event, Text):
            print(event.text, end="", flush=True)  # to the job's log
