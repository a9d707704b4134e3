"""The hub's part: passing errands between the notebook that is in control and the agents."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....protocol.codec import Frame, Message
from ....protocol.streams import Errand, PipeClosed, PipeOpened

Send = Callable[[bytes, Message, int, bytes], bool]

_DISPLACED = "Another notebook took control of this allocation. Run %allocate to take it back."


class _Route(NamedTuple):
    notebook: bytes
    number: int
    agent: bytes
    node: int


class Router:
    def __init__(self, agents: dict[bytes, int], send: Send) -> None:
        """`agents` has the node of each agent that is connected, and is kept up to date."""
        self._agents, self._send = agents, send
        self._routes: dict[str, _Route] = {}  # by pipe
        self._lost: dict[int, str] = {}  # names, by node

    def from_notebook(self, peer: bytes, frame: Frame) -> None:
        message, number, payload = frame
        assert isinstance(message, Errand)
        if isinstance(message, PipeOpened):
            self._open(peer, number, message)
        if route := self._route(message):
            self._send(route.agent, message, 0, payload)

    def from_agent(self, frame: Frame) -> None:
        message, _, payload = frame
        assert isinstance(message, Errand)
        if route := self._route(message):
            self._send(route.notebook, message, route.number, payload)

    def notebook_changed(self) -> None:
        """Another has taken control, so what was begun will never be finished."""
        while self._routes:
            pipe, route = self._routes.popitem()
            closed = PipeClosed(node=route.node, pipe=pipe, problem=_DISPLACED)
            self._send(route.agent, closed, 0, b"")
            self._send(route.notebook, closed, route.number, b"")

    def node_lost(self, node: int, name: str) -> None:
        self._lost[node] = name
        for pipe in [pipe for pipe, route in self._routes.items() if route.node == node]:
            route = self._routes.pop(pipe)
            self._send(route.notebook, self._loss(node, pipe), route.number, b"")

    def _open(self, peer: bytes, number: int, request: PipeOpened) -> None:
        for agent, node in self._agents.items():
            if node == request.node:
                self._routes[request.pipe] = _Route(peer, number, agent, node)
                return
        self._send(peer, self._loss(request.node, request.pipe), number, b"")

    def _route(self, message: Errand) -> _Route | None:
        if isinstance(message, PipeClosed):
            return self._routes.pop(message.pipe, None)
        return self._routes.get(message.pipe)

    def _loss(self, node: int, pipe: str) -> PipeClosed:
        name = self._lost.get(node, f"node {node}")
        problem = f"The agent on {name} was lost. %spmd_status shows which ranks are left."
        return PipeClosed(node=node, pipe=pipe, problem=problem)
