"""The hub's part in a push: each chunk goes to every node, and is confirmed once all have it."""

from __future__ import annotations

from collections.abc import Callable

from ...protocol.codec import Frame, Message
from ...protocol.messages import Refused
from ...protocol.transfers import PushChunk, PushStored
from ..fleet import Fleet


class Spreader:
    def __init__(self, fleet: Fleet, send: Callable[[bytes, Message, int, bytes], bool]) -> None:
        self._fleet, self._send = fleet, send
        self._pusher, self._number = b"", 0
        self._awaited: dict[int, set[bytes]] = {}  # the agents, by the chunk's start

    def spread(self, pusher: bytes, chunk: PushChunk, frame: Frame) -> None:
        if chunk.start == 0:
            self._pusher, self._number, self._awaited = pusher, frame.number, {}
        nodes = {rank // self._fleet.shape.procs for rank in chunk.ranks}
        agents = {peer for peer, node in self._fleet.nodes.items() if node in nodes}
        self._awaited[chunk.start] = agents
        for agent in list(agents):
            self._send(agent, *frame)
        if len(agents) < len(nodes):
            self._refuse()

    def note_stored(self, agent: bytes, stored: PushStored, number: int) -> None:
        if number == self._number and stored.start in self._awaited:
            self._awaited[stored.start].discard(agent)
            if not self._awaited[stored.start]:
                del self._awaited[stored.start]
                self._send(self._pusher, stored, number, b"")

    def note_lost(self, agent: bytes) -> None:
        if any(agent in agents for agents in self._awaited.values()):
            self._refuse()

    def _refuse(self) -> None:
        self._awaited = {}
        self._send(self._pusher, Refused("A node was lost. See %spmd_status."), self._number, b"")
