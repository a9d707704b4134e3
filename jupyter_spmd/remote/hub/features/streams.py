"""The hub's part: passing streams between the notebook that is in control and the agents."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....protocol.codec import Frame, Message
from ....protocol.streams import StreamClosed, StreamMessage, StreamOpened
from ..requests import Caller

Send = Callable[[bytes, Message, int, bytes], bool]

_DISPLACED = "Another notebook took control of this allocation. Run %allocate to take it back."


class _Route(NamedTuple):
    notebook: bytes
    number: int
    agent: bytes
    node: int


class StreamRouter:
    """Owns the two ends of each open stream. On the hub's loop."""

    def __init__(self, agents: dict[bytes, int], send: Send) -> None:
        """`agents` has the node of each agent that is connected, and is kept up to date."""
        self._agents, self._send = agents, send
        self._routes: dict[str, _Route] = {}  # by stream
        self._lost: dict[int, str] = {}  # names, by node

    def from_notebook(self, message: StreamMessage, caller: Caller) -> None:
        if isinstance(message, StreamOpened):
            self._open(caller.peer, caller.number, message)
        if route := self._route(message):
            self._send(route.agent, message, 0, caller.payload)

    def from_agent(self, frame: Frame) -> None:
        message, _, payload = frame
        assert isinstance(message, StreamMessage)
        if route := self._route(message):
            self._send(route.notebook, message, route.number, payload)

    def notebook_changed(self) -> None:
        """Another has taken control, so what was begun will never be finished."""
        while self._routes:
            stream, route = self._routes.popitem()
            closed = StreamClosed(node=route.node, stream=stream, problem=_DISPLACED)
            self._send(route.agent, closed, 0, b"")
            self._send(route.notebook, closed, route.number, b"")

    def node_lost(self, node: int, name: str) -> None:
        self._lost[node] = name
        for stream in [stream for stream, route in self._routes.items() if route.node == node]:
            route = self._routes.pop(stream)
            self._send(route.notebook, self._loss(node, stream), route.number, b"")

    def _open(self, peer: bytes, number: int, request: StreamOpened) -> None:
        for agent, node in self._agents.items():
            if node == request.node:
                self._routes[request.stream] = _Route(peer, number, agent, node)
                return
        self._send(peer, self._loss(request.node, request.stream), number, b"")

    def _route(self, message: StreamMessage) -> _Route | None:
        if isinstance(message, StreamClosed):
            return self._routes.pop(message.stream, None)
        return self._routes.get(message.stream)

    def _loss(self, node: int, stream: str) -> StreamClosed:
        name = self._lost.get(node, f"node {node}")
        problem = f"The agent on {name} was lost. %spmd_status shows which ranks are left."
        return StreamClosed(node=node, stream=stream, problem=problem)
