"""The hub's side of the agents: who is connected, and sending to them and asking them."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from ...output.wording import duration
from ...protocol.codec import Frame, Message, encode
from ...protocol.errors import SpmdError
from ...protocol.events import Died, Event
from ...protocol.ranks import Ranks
from ..common import network
from ..common.allocation_folder import Folder
from ..common.async_tools import wait_at_most
from ..messages.agents import Join, Launch, NotStarted, Ping, Renumber, Stop, ToRanks
from .rank_set import RankSet

_ANSWER_TIMEOUT_S = 5
_STOP_TIMEOUT_S = 15
_PINGS_AT_A_TIME = 64  # so that a large job costs little while it waits

Reply = TypeVar("Reply", bound=Message)


class _Question:
    def __init__(self, nodes: Iterable[int], is_moot: Callable[[], bool] = bool) -> None:
        self.awaited = set(nodes)  # those that are still there and have not replied
        self.is_moot = is_moot
        self.replies: dict[int, Frame] = {}
        self.changed = asyncio.Event()


class Agents:
    """Owns the table of agents, and the questions to them that are open. On the hub's loop."""

    def __init__(self, folder: Folder, send: Callable[[bytes, bytes], bool]) -> None:
        self._folder, self._send = folder, send
        self.names, self.record = folder.node_names, folder.record
        self.nodes: dict[bytes, int] = {}  # of the agents that are connected
        self.joins: dict[int, Join] = {}
        self._peers: dict[int, bytes] = {}
        self._numbers, self._pings = itertools.count(1), itertools.count()
        self._questions = {0: _Question(range(folder.record.nodes))}  # the first joins

    def receive(self, peer: bytes, frame: Frame) -> None:
        if isinstance(join := frame.message, Join):
            self.nodes[peer], self._peers[join.node], self.joins[join.node] = join.node, peer, join
        if question := self._questions.get(frame.number):
            question.replies[self.nodes[peer]] = frame
            question.awaited.discard(self.nodes[peer])
            question.changed.set()

    def remove(self, peer: bytes) -> int:
        del self._peers[node := self.nodes.pop(peer)]
        for question in self._questions.values():
            question.awaited.discard(node)
            question.changed.set()
        return node

    def after(self, event: Event, _: RankSet) -> None:
        """A death may have made a question moot."""
        for question in self._questions.values() if isinstance(event, Died) else ():
            question.changed.set()

    def first_lost(self, nodes: int) -> int | None:
        return next((node for node in range(nodes) if node not in self._peers), None)

    def close_gaps(self) -> None:
        """Number the nodes that are left from 0 on, and the lost ones after them."""
        order = sorted(range(len(self.names)), key=lambda node: node not in self._peers)
        self.names[:] = [self.names[old] for old in order]
        self.joins = {new: self.joins[old] for new, old in enumerate(order)}
        self._peers = {new: self._peers[old] for new, old in enumerate(order) if old in self._peers}
        for node, peer in self._peers.items():
            self.nodes[peer] = node
            self.tell(node, Renumber(node))

    def send(
        self,
        rank_set: RankSet,
        message: Message,
        ranks: Iterable[int] | None = None,
        number: int = 0,
        payload: bytes = b"",
    ) -> list[int]:
        """Send to the nodes of these ranks, or of the whole set. Returns those that are there."""
        nodes = range(rank_set.nodes) if ranks is None else set(map(rank_set.node_of, ranks))
        frame = encode(message, number, payload)
        return self._send_to(nodes, encode(ToRanks(rank_set.id), 0, frame))

    def tell(self, node: int, message: Message, payload: bytes = b"") -> bool:
        return bool(self._send_to([node], encode(message, 0, payload)))

    def tell_all(self, message: Message) -> None:
        self._send_to(self._peers, encode(message))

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

    def exchange(
        self,
        rank_set: RankSet,
        request: Message,
        ranks: Ranks | None = None,
        payload: bytes = b"",
        timeout: float = _ANSWER_TIMEOUT_S,
    ) -> Awaitable[list[Frame]]:
        """Sends at once. Gives the replies that come in time, unless all of `ranks` die."""
        nodes = self.send(rank_set, request, ranks, number := next(self._numbers), payload)
        self._questions[number] = _Question(nodes, lambda: bool(ranks and ranks <= rank_set.dead))

        async def in_order_of_nodes() -> list[Frame]:
            return [frame for _, frame in sorted((await self._replies(number, timeout)).items())]

        return in_order_of_nodes()

    async def ask(
        self, rank_set: RankSet, request: Message, expected: type[Reply], ranks: Ranks | None = None
    ) -> list[Reply]:
        frames = await self.exchange(rank_set, request, ranks)
        return [frame.message for frame in frames if isinstance(frame.message, expected)]

    async def ask_all(self, request: Message, timeout: float) -> dict[int, Frame]:
        """Ask each agent itself, and return the replies by node."""
        number = next(self._numbers)
        self._questions[number] = _Question(self._send_to(self._peers, encode(request, number)))
        return await self._replies(number, timeout)

    async def _replies(self, number: int, timeout: float) -> dict[int, Frame]:
        asked = self._questions[number]
        try:
            await wait_at_most(timeout, asked.changed, lambda: not asked.awaited or asked.is_moot())
        finally:
            del self._questions[number]
        return asked.replies

    async def take_step(self, step: Message | None, nodes: int) -> dict[int, Message]:
        """One step of a start, which the first `nodes` must all take. None is the first join."""
        timeout = self._folder.record.start_timeout
        frames = await (self.ask_all(step, timeout) if step else self._replies(0, timeout))
        replies = {node: frame.message for node, frame in frames.items()}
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

    async def launch(self, ranks: RankSet, store_port: int, only: Ranks | None = None) -> None:
        identity = ranks.id, ranks.ranks[min(only or [0])].incarnation, ranks.is_script
        launch = Launch(*identity, self._master_addr(), store_port, ranks.nodes, ranks.procs, only)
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
        """An agent's answer is to leave."""
        await self.ask_all(Stop(), _STOP_TIMEOUT_S)
