"""Passing streams between the notebook that is in control and the agents."""

from __future__ import annotations

from ....protocol.streams import StreamClosed, StreamMessage, StreamOpened
from ..agents import Agents
from ..requests import Caller

_DISPLACED = "Another notebook took control of this allocation. Run %allocate to take it back."


class StreamRouter:
    """Owns the two ends of each open stream. On the hub's loop."""

    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._ends: dict[str, tuple[Caller, int]] = {}  # the notebook and the node, by stream

    def from_notebook(self, message: StreamMessage, caller: Caller) -> None:
        if isinstance(message, StreamOpened):
            self._ends[message.stream] = caller, message.node
        if message.stream not in self._ends:
            return
        if not self._agents.tell(message.node, message, caller.payload):
            self.node_lost(message.node)
        elif isinstance(message, StreamClosed):
            del self._ends[message.stream]

    def from_agent(self, message: StreamMessage, payload: bytes) -> None:
        if message.stream in self._ends:
            self._ends[message.stream][0].reply(message, payload)
        if isinstance(message, StreamClosed):
            self._ends.pop(message.stream, None)

    def notebook_changed(self) -> None:
        """Another has taken control, so what was begun will never be finished."""
        self._close(_DISPLACED)

    def node_lost(self, node: int) -> None:
        name = self._agents.names[node]
        self._close(f"The agent on {name} was lost. %spmd_status shows which ranks are left.", node)

    def _close(self, problem: str, on_node: int | None = None) -> None:
        for stream, (_, node) in list(self._ends.items()):
            if on_node in (None, node):
                closed = StreamClosed(node=node, stream=stream, problem=problem)
                self._agents.tell(node, closed)
                self.from_agent(closed, b"")
