"""The hub's side of the agents: the roll call at each start, questions, and the stop."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from ...output.wording import duration
from ...protocol import messages
from ...protocol.codec import Message, encode
from ...protocol.errors import SpmdError
from ...protocol.records import Record
from ..common import network
from ..common.allocation_folder import Folder
from ..common.async_tools import wait_at_most

_ANSWER_TIMEOUT_S = 5
_STOP_TIMEOUT_S = 15
_PINGS_AT_A_TIME = 64

Reply = TypeVar("Reply", bound=Message)


class Agents:
    def __init__(self, folder: Folder, send: Callable[[bytes, bytes], bool]) -> None:
        self._folder, self._send = folder, send
        self.shape = folder.record  # with the nodes and ranks that are in use
        self.script_shape: Record | None = None  # while a script's ranks stand in for those
        self.nodes: dict[bytes, int] = {}  # of the agents that are connected
        self._peers: dict[int, bytes] = {}
        self._joins: dict[int, messages.Join] = {}
        self._numbers = itertools.count(1)
        self._replies: dict[int, dict[int, Message]] = {0: {}}  # by request, then by node
        self._changed = asyncio.Event()
        self._pings = itertools.count()

    @property
    def attached(self) -> messages.Attached:
        infos = tuple(self._joins[node].info for node in range(self.shape.nodes))
        return messages.Attached(infos, self.shape.procs)

    def node_of(self, rank: int) -> str:
        return self._folder.node_names[rank // (self.script_shape or self.shape).procs]

    def receive(self, peer: bytes, message: Message, number: int) -> None:
        if isinstance(message, messages.Join):
            self.nodes[peer], self._peers[message.node] = message.node, peer
            self._joins[message.node] = message
        self._replies.get(number, {})[self.nodes[peer]] = message
        self._changed.set()

    def remove(self, peer: bytes) -> int:
        self._changed.set()
        return self.nodes.pop(peer)

    def send(self, ranks: Iterable[int], message: Message, number: int = 0) -> None:
        procs, frame = (self.script_shape or self.shape).procs, encode(message, number)
        for node in {rank // procs for rank in ranks}:
            self._send(self._peers[node], frame)

    def broadcast(self, message: Message, number: int = 0) -> None:
        self._send_to(list(self.nodes), encode(message, number))

    def ping(self) -> list[bytes]:
        """Returns whom. Many agents take turns, so that a large job costs little while it waits."""
        turns = max(1, math.ceil(len(self.nodes) / _PINGS_AT_A_TIME))
        peers = list(self.nodes)[next(self._pings) % turns :: turns]
        self._send_to(peers, encode(messages.Ping()))
        return peers

    def _send_to(self, peers: list[bytes], frame: bytes) -> None:
        for peer in peers:
            self._send(peer, frame)

    async def ask(self, request: Message, expected: type[Reply]) -> list[Reply]:
        """The replies of the agents that answer in time."""
        replies = await self.gather(request, _ANSWER_TIMEOUT_S)
        return [reply for reply in replies.values() if isinstance(reply, expected)]

    async def ask_one(self, rank: int, request: Message) -> Message | None:
        """Of the notebook's ranks."""
        number = next(self._numbers)
        replies = self._replies[number] = {}
        self._send(self._peers[rank // self.shape.procs], encode(request, number))
        await wait_at_most(_ANSWER_TIMEOUT_S, self._changed, lambda: replies)
        return self._replies.pop(number).get(rank // self.shape.procs)

    async def gather(self, request: Message, timeout: float) -> dict[int, Message]:
        number = next(self._numbers)
        replies = self._replies[number] = {}
        self.broadcast(request, number)

        def all_have_replied() -> bool:
            return len(replies) >= len(self.nodes) and replies.keys() >= {*self.nodes.values()}

        try:
            await wait_at_most(timeout, self._changed, all_have_replied)
        finally:
            del self._replies[number]
        return replies

    async def start(self) -> None:
        joined, shape = self._replies[0], self.shape
        await wait_at_most(shape.start_timeout, self._changed, lambda: len(joined) == shape.nodes)
        await self._launch(joined)

    def reshaped(self, restart: messages.Restart) -> Record:
        """The shape that a restart asks for, if what is held can give it."""
        held = self._folder.record
        nodes, procs = restart.nodes or self.shape.nodes, restart.procs or self.shape.procs
        if nodes > held.nodes or procs > max(held.procs, held.gpus):
            raise SpmdError(
                f"This allocation has room for nodes={held.nodes} "
                f"procs={max(held.procs, held.gpus)}, so nothing was restarted. "
                "For more, %deallocate and %allocate again."
            )
        if lost := sorted(set(range(nodes)) - {*self.nodes.values()}):
            fewer = f"Restart with nodes={lost[0]}, or " if lost[0] else "For new ranks, "
            raise SpmdError(
                f"The agent on {self._folder.node_names[lost[0]]} was lost, so nothing was "
                f"restarted. {fewer}%deallocate and %allocate again."
            )
        return replace(held, nodes=nodes, procs=procs)

    async def restart(self, shape: Record, cold: bool) -> None:
        self.shape = shape
        await self._launch(await self.gather(messages.Restart(cold), shape.start_timeout))

    async def _launch(self, joined: dict[int, Message]) -> None:
        self._roll_call(joined, self.shape)
        port, shape = self._joins[0].store_port, self.shape
        launch = messages.Launch(self.master_addr(), port, shape.nodes, shape.procs)
        await self.call_all(launch, shape)

    async def call_all(self, step: Message, shape: Record) -> dict[int, Message]:
        """A step of a start, which each node of that shape has to take."""
        self._roll_call(replies := await self.gather(step, shape.start_timeout), shape)
        return replies

    def _roll_call(self, replies: dict[int, Message], shape: Record) -> None:
        for reply in replies.values():
            if isinstance(reply, messages.NotRestarted):
                raise SpmdError(reply.problem)
        if missing := sorted(set(range(shape.nodes)) - replies.keys()):
            names = ",".join(self._folder.node_names[node] for node in missing)
            if self._joins.keys() - {*self.nodes.values()} >= set(missing):
                raise SpmdError(f"The agent on {names} ended before its ranks were ready.")
            raise SpmdError(
                f"{names} did not start within {duration(self.shape.start_timeout)}. "
                f"Try again, or keep away from it with sbatch=--exclude={names}."
            )

    def master_addr(self) -> str:
        if self._folder.record.nodes == 1 and "MASTER_ADDR" not in self._folder.secrets.env:
            return network.LOOPBACK
        for host in self._joins[0].reachable:
            if all(host in join.reachable for join in self._joins.values()):
                return host
        seen = "; ".join(f"{j.info.name}: {', '.join(j.reachable)}" for j in self._joins.values())
        raise SpmdError(
            f"No address of the first node works from every node ({seen}). Pass env.MASTER_ADDR=..."
        )

    async def stop(self) -> None:
        self.broadcast(messages.Stop())
        await wait_at_most(_STOP_TIMEOUT_S, self._changed, lambda: not self.nodes)
