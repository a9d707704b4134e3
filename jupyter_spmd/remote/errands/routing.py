"""The hub's part: passing errands between the notebook that is in control and the agents."""

from __future__ import annotations

from collections.abc import Callable

from ...protocol.codec import Frame, Message
from ...protocol.errands import Errand

Send = Callable[[bytes, Message, int, bytes], bool]


class Router:
    def __init__(self, agents: dict[bytes, int], send: Send) -> None:
        """`agents` has the node of each agent that is connected, and is kept up to date."""
        self._agents, self._send = agents, send
        self._notebook: bytes | None = None

    def from_notebook(self, peer: bytes, frame: Frame) -> None:
        assert isinstance(frame.message, Errand)
        self._notebook = peer
        for agent, node in self._agents.items():
            if node == frame.message.node:
                self._send(agent, *frame)

    def from_agent(self, frame: Frame) -> None:
        if self._notebook:
            self._send(self._notebook, *frame)

    def notebook_changed(self) -> None:
        """Another has taken control, so what was begun will never be finished."""
        self._notebook = None

    def node_lost(self, node: int, name: str) -> None:
        pass
