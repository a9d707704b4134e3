"""The hub's side of the agents: who is connected, and sending to them and asking them."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from ...output.wording import duration
from ...protocol.codec import Message, encode
from ...protocol.errors import SpmdError
from ..common import network
from ..common.allocation_folder import Folder
from ..common.async_tools import wait_at_most
from ..messages.agents import Join, Launch, NotStarted, Ping, Stop, ToRanks
from .rank_set import RankSet

_ANSWER_TIMEOUT_S = 5
_STOP_TIMEOUT_S = 15
_PINGS_AT_A_TIME = 64  # so that a large job costs little while it waits

Reply = TypeVar("Reply", bound=Message)


class _Question(NamedTuple):
    awaited: set[int]  # the nodes that are still there and have not replied
    replies: dict[int, Message]


class Agents:
    """Owns the table of agents, and the questions to them that are open. On the hub's loop."""

    def __init__(self, folder: Folder, send: Callable[[bytes, bytes], bool]) -> None:
        self._folder, self._send = folder, send
        self.names = folder.node_names
        self.nodes: dict[bytes, int] = {}  # of the agents that are connected
        self.joins: dict[int, Join] = {}
        self._peers: dict[int, bytes] = {}
        self._numbers, self._pings = itertools.count(1), itertools.count()
        self._questions = {0: _Question(set(range(folder.record.nodes)), {})}  # the first joins
        self._changed = asyncio.Event()

    def receive(self, peer: bytes, message: Message, number: int) -> None:
        if isinstance(message, Join):
            self.nodes[peer], self._peers[message.node] = message.node, peer
            self.joins[message.node] = message
        if question := self._questions.get(number):
            question.replies[self.nodes[peer]] = message
            question.awaited.discard(self.nodes[peer])
            self._changed.set()

    def remove(self, peer: bytes) -> int:
        del self._peers[node := self.nodes.pop(peer)]
        for question in self._questions.values():
            question.awaited.discard(node)
        self._changed.set()
        return node

    def first_lost(self, nodes: int) -> int | None:
        return next((node for node in range(nodes) if node not in self._peers), None)

    def send(
        self,
        rank_set: RankSet,
        message: Message,
        ranks: Iterable[int] | None = None,
        number: int = 0,
    ) -> list[int]:
        """Send to the nodes of these ranks, or of the whole set. Returns those that are there."""
        nodes = range(rank_set.nodes) if ranks is None else set(map(rank_set.node_of, ranks))
        return self._send_to(nodes, encode(ToRanks(rank_set.id), 0, encode(message, number)))

    def broadcast(self, message: Message, number: int = 0) -> list[int]:
        return self._send_to(self._peers, encode(message, number))

    def ping(self) -> list[bytes]:
        """Ping some of the agents, in rotation, and return those that were pinged."""
        turns = max(1, math.ceil(len(self.nodes) / _PINGS_AT_A_TIME))
        nodes = self._send_to(list(self._peers)[next(self._pings) % turns :: turns], encode(Ping()))
        return [self._peers[node] for node in nodes]

    def _send_to(self, nodes: Iterable[int], frame: bytes) -> list[int]:
        connected = [node for node in nodes if node in self._peers]
        for node in connected:
            self._send(self._peers[node], frame)
        return connected

    async def ask(
        self,
        rank_set: RankSet,
        request: Message,
        expected: type[Reply],
        ranks: Iterable[int] | None = None,
    ) -> list[Reply]:
        """The replies of those agents of the ranks that answer in time."""
        number = next(self._numbers)
        self._questions[number] = _Question(set(self.send(rank_set, request, ranks, number)), {})
        replies = await self._replies(number, _ANSWER_TIMEOUT_S)
        return [reply for reply in replies.values() if isinstance(reply, expected)]

    async def ask_all(self, request: Message, timeout: float) -> dict[int, Message]:
        """Ask each agent itself, and return the replies by node."""
        number = next(self._numbers)
        self._questions[number] = _Question(set(self.broadcast(request, number)), {})
        return await self._replies(number, timeout)

    async def _replies(self, number: int, timeout: float) -> dict[int, Message]:
        question = self._questions[number]
        try:
            await wait_at_most(timeout, self._changed, lambda: not question.awaited)
        finally:
            del self._questions[number]
        return question.replies

    async def take_step(self, step: Message | None, nodes: int) -> dict[int, Message]:
        """One step of a start, which the first `nodes` must all take. None is the first join."""
        timeout = self._folder.record.start_timeout
        replies = await (self.ask_all(step, timeout) if step else self._replies(0, timeout))
        for reply in replies.values():
            if isinstance(reply, NotStarted):
                raise SpmdError(reply.problem)
        if missing := sorted(set(range(nodes)) - replies.keys()):
            names = ",".join(self.names[node] for node in missing)
            if self.joins.keys() - self._peers.keys() >= set(missing):
                raise SpmdError(f"The agent on {names} ended before its ranks were ready.")
            raise SpmdError(
                f"{names} did not start within {duration(timeout)}. "
                f"Try again, or keep away from it with sbatch=--exclude={names}."
            )
        return replies

    async def launch(self, ranks: RankSet, store_port: int) -> None:
        identity = ranks.id, ranks.ranks[0].incarnation, ranks.is_script
        launch = Launch(*identity, self._master_addr(), store_port, ranks.nodes, ranks.procs)
        await self.take_step(launch, ranks.nodes)

    def _master_addr(self) -> str:
        if self._folder.record.nodes == 1 and "MASTER_ADDR" not in self._folder.secrets.env:
            return network.LOOPBACK
        for host in self.joins[0].reachable:
            if all(host in join.reachable for join in self.joins.values()):
                return host
        seen = "; ".join(f"{j.info.name}: {', '.join(j.reachable)}" for j in self.joins.values())
        raise SpmdError(
            f"No address of the first node works from every node ({seen}). Pass env.MASTER_ADDR=..."
        )

    async def stop(self) -> None:
        self.broadcast(Stop())
        await wait_at_most(_STOP_TIMEOUT_S, self._changed, lambda: not self.nodes)
