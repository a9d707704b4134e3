"""The hub's part in pulls and pushes: it passes their chunks on."""

from __future__ import annotations

from collections.abc import Callable

from ....protocol.codec import Frame, Message
from ....protocol.errors import SpmdError
from ....protocol.events import Died, Event
from ....protocol.messages import Chunk, ReadChunk, Refused
from ....protocol.transfers import PushOpened, PushStored
from ..core import Core
from ..rank_set import RankSet
from ..refusals import explain_death
from ..requests import Caller
from .push_fanout import PushFanout


class VariableRouter:
    """Owns the requests for chunks that ranks have yet to answer. On the hub's loop."""

    def __init__(self, core: Core, send: Callable[[bytes, Message, int, bytes], bool]) -> None:
        self._core, self._send = core, send
        core.listeners.append(self._after)
        self.fanout = PushFanout(core, send)
        self._notebook = b""
        self._unanswered: dict[int, set[int]] = {}  # by rank

    def hand_to(self, notebook: bytes) -> None:
        self._notebook = notebook
        self._unanswered.clear()

    def read_chunk(self, request: ReadChunk, caller: Caller) -> None:
        state = self._core.state
        if state.script:
            raise SpmdError("A script has started since. Pull again.")
        if request.rank in state.notebook.dead:
            raise SpmdError(_cannot_pull(state.notebook, request.rank))
        self._unanswered.setdefault(request.rank, set()).add(caller.number)
        self._core.agents.send(state.notebook, request, [request.rank], caller.number)

    def from_agent(self, agent: bytes, frame: Frame) -> bool:
        """False if the frame is not about a transfer."""
        match message := frame.message:
            case PushStored() | PushOpened():
                self.fanout.note_stored(agent, message, frame.number)
            case Chunk() | Refused():
                if isinstance(message, Chunk):
                    self._unanswered.get(message.rank, set()).discard(frame.number)
                if self._notebook:
                    self._send(self._notebook, *frame)
            case _:
                return False
        return True

    def _after(self, event: Event, rank_set: RankSet) -> None:
        for rank in event.ranks if isinstance(event, Died) else ():
            for number in self._unanswered.pop(rank, ()):
                self._send(self._notebook, Refused(_cannot_pull(rank_set, rank)), number, b"")


def _cannot_pull(rank_set: RankSet, rank: int) -> str:
    return f"Nothing was pulled: {explain_death(rank_set, frozenset({rank}))}"
