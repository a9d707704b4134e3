"""The hub's part in a push: each chunk goes to every node, and is confirmed once all have it."""

from __future__ import annotations

from collections.abc import Callable

from ....protocol.codec import Message
from ....protocol.messages import Refused
from ....protocol.transfers import DropPush, OpenPush, PushChunk, PushOpened, PushStored
from ..core import Core
from ..requests import Caller


class PushFanout:
    """Owns the chunks of the latest push that some node has yet to confirm."""

    def __init__(self, core: Core, send: Callable[[bytes, Message, int, bytes], bool]) -> None:
        self._core, self._send = core, send
        self._pusher, self._number = b"", 0
        self._awaited: dict[int, set[bytes]] = {}  # the agents, by the chunk's start
        self._opened: list[PushOpened] = []

    def spread(self, chunk: PushChunk | OpenPush, caller: Caller) -> None:
        if (start := chunk.start if isinstance(chunk, PushChunk) else 0) == 0:
            self._pusher, self._number, self._awaited, self._opened = (
                caller.peer,
                caller.number,
                {},
                [],
            )
        nodes = set(map(self._core.state.notebook.node_of, chunk.ranks))
        agents = {peer for peer, node in self._core.agents.nodes.items() if node in nodes}
        self._awaited[start] = agents
        for agent in list(agents):
            self._send(agent, chunk, caller.number, caller.payload)
        if len(agents) < len(nodes):
            self._refuse()

    def drop(self, request: DropPush, _: Caller) -> None:
        self._core.agents.broadcast(request)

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
