"""The hub's part in a push: each chunk goes to every node, and is confirmed once all have it."""

from __future__ import annotations

from collections.abc import Callable

from ....protocol.codec import Frame, Message
from ....protocol.messages import Refused
from ....protocol.transfers import OpenPush, PushChunk, PushOpened, PushStored
from ..agents import Agents


class PushFanout:
    def __init__(self, agents: Agents, send: Callable[[bytes, Message, int, bytes], bool]) -> None:
        self._agents, self._send = agents, send
        self._pusher, self._number = b"", 0
        self._awaited: dict[int, set[bytes]] = {}  # the agents, by the chunk's start
        self._opened: list[PushOpened] = []

    def spread(self, pusher: bytes, chunk: PushChunk | OpenPush, frame: Frame) -> None:
        if (start := chunk.start if isinstance(chunk, PushChunk) else 0) == 0:
            self._pusher, self._number, self._awaited, self._opened = pusher, frame.number, {}, []
        nodes = {rank // self._agents.shape.procs for rank in chunk.ranks}
        agents = {peer for peer, node in self._agents.nodes.items() if node in nodes}
        self._awaited[start] = agents
        for agent in list(agents):
            self._send(agent, *frame)
        if len(agents) < len(nodes):
            self._refuse()

    def note_stored(self, agent: bytes, reply: PushStored | PushOpened, number: int) -> None:
        start = reply.start if isinstance(reply, PushStored) else 0
        if number != self._number or start not in self._awaited:
            return
        if isinstance(reply, PushOpened):
            self._opened.append(reply)
        self._awaited[start].discard(agent)
        if not self._awaited[start]:
            del self._awaited[start]
            self._send(self._pusher, self._all_endpoints() if self._opened else reply, number, b"")

    def _all_endpoints(self) -> PushOpened:
        endpoints = tuple(endpoint for opened in self._opened for endpoint in opened.endpoints)
        stored = min(opened.stored for opened in self._opened)
        return PushOpened(endpoints if len(endpoints) == len(self._opened) else (), stored)

    def note_lost(self, agent: bytes) -> None:
        if any(agent in agents for agents in self._awaited.values()):
            self._refuse()

    def _refuse(self) -> None:
        self._awaited = {}
        self._send(self._pusher, Refused("A node was lost. See %spmd_status."), self._number, b"")
