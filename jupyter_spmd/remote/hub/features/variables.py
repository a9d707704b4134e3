"""The hub's part in pulls and pushes: it passes their chunks on."""

from __future__ import annotations

from collections.abc import Callable

from ....protocol.codec import Frame, Message
from ....protocol.errors import SpmdError
from ....protocol.events import RankState
from ....protocol.messages import Chunk, ReadChunk, Refused
from ....protocol.ranks import Ranks
from ....protocol.transfers import DropPush, OpenPush, PushChunk, PushOpened, PushStored
from ..agents import Agents
from ..state import HubState
from .push_fanout import PushFanout


class VariableRouter:
    def __init__(
        self, world: HubState, agents: Agents, send: Callable[[bytes, Message, int, bytes], bool]
    ) -> None:
        self._world, self._agents, self._send = world, agents, send
        self._fanout = PushFanout(agents, send)
        self._notebook = b""
        self._unanswered: dict[int, set[int]] = {}  # requests for chunks, by rank

    def hand_to(self, notebook: bytes) -> None:
        self._notebook = notebook
        self._unanswered.clear()

    def from_notebook(self, frame: Frame) -> None:
        match message := frame.message:
            case PushChunk() | OpenPush():
                self._fanout.spread(self._notebook, message, frame)
            case DropPush():
                self._agents.broadcast(message)
            case ReadChunk():
                if self._world.aside:
                    raise SpmdError("A script has started since. Pull again.")
                if self._world.ranks[message.rank].state is RankState.DEAD:
                    raise SpmdError(self._cannot_pull(message.rank))
                self._unanswered.setdefault(message.rank, set()).add(frame.number)
                self._agents.send([message.rank], message, frame.number)

    def from_agent(self, agent: bytes, frame: Frame) -> bool:
        """False if the frame is not about a transfer."""
        match message := frame.message:
            case PushStored() | PushOpened():
                self._fanout.note_stored(agent, message, frame.number)
            case Chunk() | Refused():
                if isinstance(message, Chunk):
                    self._unanswered.get(message.rank, set()).discard(frame.number)
                if self._notebook:
                    self._send(self._notebook, *frame)
            case _:
                return False
        return True

    def note_lost(self, agent: bytes) -> None:
        self._fanout.note_lost(agent)

    def note_dead(self, ranks: Ranks) -> None:
        for rank in ranks:
            for number in self._unanswered.pop(rank, ()):
                self._send(self._notebook, Refused(self._cannot_pull(rank)), number, b"")

    def _cannot_pull(self, rank: int) -> str:
        return f"Nothing was pulled: {self._world.explain_death(frozenset({rank}))}"
