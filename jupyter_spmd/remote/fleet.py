"""The hub's side of the agents: the roll call at the start, status, and the stop."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable

from ..output.wording import duration
from ..protocol import messages
from ..protocol.codec import Message
from ..protocol.errors import SpmdError
from . import network
from .folder import Folder

_STATUS_TIMEOUT_S = 5
_STOP_TIMEOUT_S = 15


class Fleet:
    def __init__(self, folder: Folder, send: Callable[[bytes, Message, int], bool]) -> None:
        self._folder, self._record, self._send = folder, folder.record, send
        self.nodes: dict[bytes, int] = {}  # of the agents that are connected
        self._peers: dict[int, bytes] = {}
        self._joins: dict[int, messages.Join] = {}
        self._launched: set[int] = set()
        self._numbers = itertools.count(1)
        self._reports: dict[int, list[messages.StatusReport]] = {}
        self._changed = asyncio.Event()

    @property
    def infos(self) -> tuple[messages.NodeInfo, ...]:
        return tuple(self._joins[node].info for node in sorted(self._joins))

    def receive(self, peer: bytes, message: Message, number: int) -> None:
        match message:
            case messages.Join():
                self.nodes[peer], self._peers[message.node] = message.node, peer
                self._joins[message.node] = message
            case messages.Launched():
                self._launched.add(self.nodes[peer])
            case messages.StatusReport():
                self._reports.get(number, []).append(message)
        self._changed.set()

    def remove(self, peer: bytes) -> int:
        self._changed.set()
        return self.nodes.pop(peer)

    def send(self, ranks: Iterable[int], message: Message, number: int = 0) -> None:
        for node in {rank // self._record.procs for rank in ranks}:
            self._send(self._peers[node], message, number)

    def broadcast(self, message: Message, number: int = 0) -> None:
        for peer in list(self.nodes):
            self._send(peer, message, number)

    async def start(self) -> None:
        await self._roll_call(self._joins.keys())
        self.broadcast(messages.Launch(self._master_addr(), self._joins[0].store_port))
        await self._roll_call(self._launched)

    async def _roll_call(self, present: Iterable[int]) -> None:
        everyone, timeout = set(range(self._record.nodes)), self._record.start_timeout
        await self._wait(lambda: everyone.issubset(present), timeout)
        if missing := sorted(everyone.difference(present)):
            names = ",".join(self._folder.node_names[node] for node in missing)
            raise SpmdError(
                f"{names} did not start within {duration(timeout)}. "
                f"Try again, or keep away from it with sbatch=--exclude={names}."
            )

    def _master_addr(self) -> str:
        if self._record.nodes == 1 and "MASTER_ADDR" not in self._folder.secrets.env:
            return network.LOOPBACK
        for host in self._joins[0].reachable:
            if all(host in join.reachable for join in self._joins.values()):
                return host
        seen = "; ".join(f"{j.info.name}: {', '.join(j.reachable)}" for j in self._joins.values())
        raise SpmdError(
            f"No address of the first node works from every node ({seen}). Pass env.MASTER_ADDR=..."
        )

    async def status(self) -> dict[int, messages.RankStatus]:
        number = next(self._numbers)
        reports = self._reports[number] = []
        self.broadcast(messages.GetStatus(), number)
        await self._wait(lambda: len(reports) >= len(self.nodes), _STATUS_TIMEOUT_S)
        del self._reports[number]
        return {status.rank: status for report in reports for status in report.ranks}

    async def stop(self) -> None:
        self.broadcast(messages.Stop())
        await self._wait(lambda: not self.nodes, _STOP_TIMEOUT_S)

    async def _wait(self, condition: Callable[[], bool], timeout: float) -> None:
        async def until() -> None:
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(until(), timeout)
