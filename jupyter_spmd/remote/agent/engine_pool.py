"""A node's fork server, and the engines and the store that it forks, as the agent holds them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial

from ...protocol.codec import Frame, Message
from ...protocol.errors import SpmdError
from ...protocol.events import Event, Text
from ..common import processes
from ..common.async_tools import Spawn
from ..common.socketpair import AsyncChannel
from ..messages.agents import Launch
from ..messages.node import EndChildren, EngineExited, ForkEngine, ForkStore, ImportMore, Warm
from .early_start import ForkServerProcess, start_fork_server
from .engine_handle import EngineHandle
from .hub_sender import HubSender


class EnginePool:
    """Owns a fork server and the engines of one rank set on this node. On the agent's loop."""

    fork_server_role = "fork-server"
    handle_class: Callable[..., EngineHandle] = EngineHandle

    def __init__(
        self,
        node_name: str,
        sender: HubSender,
        spawn: Spawn,
        started: ForkServerProcess | None = None,
    ) -> None:
        """It takes over a fork server that was `started` before there was a loop."""
        self._node_name, self._sender, self._spawn = node_name, sender, spawn
        self._started = started
        self.rank_set = 0  # the id of the one that `engines` belong to
        self.engines: dict[int, EngineHandle] = {}
        self._fork_server: subprocess.Popen[bytes] | None = None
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

    def import_more(self) -> None:
        if self._fork_server:
            self._channel.send(ImportMore())

    async def end_engines(self, ranks: Collection[int]) -> None:
        """To be launched again, beside the others. Their workers hold their GPUs too."""
        if ranks and not self._fork_server:
            raise SpmdError(self._problem)
        for engine in map(self.engines.__getitem__, ranks):
            if engine.pid:
                processes.send_signal(-engine.pid, signal.SIGKILL)
        while any(self.engines[rank].pid for rank in ranks):
            self._changed.clear()
            await self._changed.wait()
        self._problem = ""

    async def launch(self, launch: Launch, requests: Iterable[ForkEngine]) -> None:
        self.rank_set = launch.rank_set
        emit = partial(self._on_event, launch.incarnation)
        relay = partial(self._sender.relay, launch.incarnation)
        for request in requests:
            engine = self.handle_class(request.rank, emit, relay, self._changed.set)
            self._fork(request, await engine.open())
            if replaced := self.engines.get(request.rank):
                replaced.stop()
                replaced.close()
            self.engines[request.rank] = engine
        await self._until(lambda: all(engine.pid for engine in self.engines.values()))
        self._launched = True

    async def stop(self) -> None:
        self._dismiss_engines()
        if fork_server := self._fork_server:
            self._let_go_of_fork_server()
            if self._warm is None:  # it is still importing, and would not notice
                processes.send_signal(fork_server.pid, signal.SIGTERM)
            await self._exited.wait()
        self._close_engines()

    def _let_go_of_fork_server(self) -> None:
        self._fork_server = None
        self._channel.close()
        self._handover.close()

    def _close_engines(self) -> None:
        while self.engines:
            self.engines.popitem()[1].close()

    def _dismiss_engines(self) -> None:
        self._launched, self.rank_set = False, 0
        for engine in self.engines.values():
            engine.stop()

    async def _until(self, done: Callable[[], object]) -> None:
        while not done():
            if self._problem:
                raise SpmdError(self._problem)
            self._changed.clear()
            await self._changed.wait()

    async def _start_fork_server(self, env: dict[str, str]) -> None:
        started = self._started or start_fork_server(env, self.fork_server_role)
        self._started = None
        self._fork_server, self._handover = started.process, started.handover
        self._channel, self._exited = AsyncChannel(self._on_fork_server_frame), asyncio.Event()
        await self._channel.adopt(started.channel)
        loop, exited = asyncio.get_running_loop(), self._exited

        def wait() -> None:
            started.process.wait()
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(exited.set)

        threading.Thread(target=wait, daemon=True).start()
        self._spawn(self._watch(started.process, exited))

    async def _watch(self, fork_server: subprocess.Popen[bytes], exited: asyncio.Event) -> None:
        await exited.wait()
        how = processes.describe_exit(fork_server.returncode)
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

    def _on_event(self, incarnation: int, rank: int, event: Event) -> None:
        if self._launched:
            self._sender.add(incarnation, rank, event)
        elif isinstance(event, Text):
            print(event.text, end="", flush=True)  # to the job's log
