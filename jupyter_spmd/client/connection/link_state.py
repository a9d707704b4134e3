"""The states of the link to a job, and what moves it between them. It does no I/O.

    DETACHED ─▶ ATTACHING ─▶ CONNECTED ◀─▶ SILENT ◀─▶ DOWN ◀─▶ NEEDS_LOGIN or LOGIN_REFUSED

From any of these but the first two, a socket that has closed leads to LOST, and from there the
next use attaches again. ENDED and RELEASED can follow any state, and are final.
"""

from __future__ import annotations

import enum
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...protocol.errors import SpmdError
from ...transport.base import NeedsUser, TransportError

_LONGEST_GAP_S = 30.0  # each try that gets through asks squeue
_TRIES_PER_DOWNTIME = 20  # so that the gap grows with the time that the link has been down


class Phase(enum.Enum):
    DETACHED = "detached"  # it has no socket yet
    ATTACHING = "attaching"  # there is nothing to resume yet, so a drop means starting over
    CONNECTED = "connected"
    SILENT = "silent"  # it has a route, but has not heard the hub there lately, or yet
    DOWN = "down"  # it has none, and the background thread is trying
    NEEDS_LOGIN = "needs login"  # that thread cannot ask for what the login wants
    LOGIN_REFUSED = "login refused"  # only the user tries again, as failures get accounts locked
    LOST = "lost"
    ENDED = "ended"  # without the user's asking
    RELEASED = "released"


class LinkEvent(enum.Enum):
    DIALLED = enum.auto()
    ATTACHED = enum.auto()
    HEARD = enum.auto()
    WENT_SILENT = enum.auto()
    DROPPED = enum.auto()
    TRY_ENDED = enum.auto()  # with the error, if there was one
    CLOSED = enum.auto()
    CONTROL_TAKEN = enum.auto()  # by another notebook
    CONTROL_REGAINED = enum.auto()
    HUB_IS_ENDING = enum.auto()  # with the hub's reason
    JOB_ENDED = enum.auto()  # with a sentence for the user
    RELEASE_BEGUN = enum.auto()
    RELEASE_ENDED = enum.auto()
    RELEASED = enum.auto()  # with a sentence for the user


_DIALLED = (Phase.CONNECTED, Phase.SILENT)
_DOWN = (Phase.DOWN, Phase.NEEDS_LOGIN, Phase.LOGIN_REFUSED)
_FINAL = (Phase.ENDED, Phase.RELEASED)


@dataclass(frozen=True)
class LinkState:
    phase: Phase = Phase.DETACHED
    problem: SpmdError | None = None  # why the last try to get it back failed
    left_at: float = 0.0  # when it last stopped being connected
    hub_ending: str | None = None  # the reason, if the hub has said that it is ending
    ending: str | None = None  # how the job has ended
    is_releasing: bool = False
    is_taken: bool = False

    @property
    def is_dialled(self) -> bool:
        return self.phase in _DIALLED

    @property
    def is_down(self) -> bool:
        return self.phase in _DOWN

    @property
    def is_resumable(self) -> bool:
        """Whether requests will get through once, now or when the link is back."""
        return self.is_dialled or self.is_down

    @property
    def needs_user(self) -> bool:
        return self.phase in (Phase.NEEDS_LOGIN, Phase.LOGIN_REFUSED)

    def gap_between_tries(self, now: float) -> float:
        return min((now - self.left_at) / _TRIES_PER_DOWNTIME, _LONGEST_GAP_S)


def transition(
    state: LinkState, event: LinkEvent, detail: str | SpmdError | None, now: float
) -> LinkState:
    """An event that does not fit the phase is late, from another thread, and changes nothing."""
    phase = state.phase
    if phase in _FINAL:
        return state
    left_at = now if phase is Phase.CONNECTED else state.left_at
    match event:
        case LinkEvent.DIALLED if phase in (Phase.DETACHED, Phase.LOST):
            return LinkState(Phase.ATTACHING, is_releasing=state.is_releasing)
        case LinkEvent.DIALLED if state.is_down:
            return replace(state, phase=Phase.SILENT, problem=None)
        case LinkEvent.ATTACHED if phase is Phase.ATTACHING:
            return replace(state, phase=Phase.CONNECTED)
        case LinkEvent.HEARD if phase is Phase.SILENT:
            return replace(state, phase=Phase.CONNECTED)
        case LinkEvent.WENT_SILENT if phase is Phase.CONNECTED:
            return replace(state, phase=Phase.SILENT, left_at=left_at)
        case LinkEvent.DROPPED if state.is_dialled and not state.hub_ending:
            return replace(state, phase=Phase.DOWN, left_at=left_at)
        case LinkEvent.DROPPED | LinkEvent.CLOSED if state.is_resumable:
            return replace(state, phase=Phase.LOST, problem=None)
        case LinkEvent.DROPPED | LinkEvent.CLOSED if phase is Phase.ATTACHING:
            return replace(state, phase=Phase.DETACHED)
        case LinkEvent.TRY_ENDED if state.is_down and not isinstance(detail, str):
            return replace(state, phase=_after_a_try(detail), problem=detail)
        case LinkEvent.CONTROL_TAKEN | LinkEvent.CONTROL_REGAINED:
            return replace(state, is_taken=event is LinkEvent.CONTROL_TAKEN)
        case LinkEvent.HUB_IS_ENDING:
            return replace(state, hub_ending=str(detail))
        case LinkEvent.JOB_ENDED | LinkEvent.RELEASED:
            phase = Phase.RELEASED if event is LinkEvent.RELEASED else Phase.ENDED
            return LinkState(phase, hub_ending=state.hub_ending, ending=str(detail))
        case LinkEvent.RELEASE_BEGUN | LinkEvent.RELEASE_ENDED:
            return replace(state, is_releasing=event is LinkEvent.RELEASE_BEGUN)
    return state


def _after_a_try(problem: SpmdError | None) -> Phase:
    if problem is None or isinstance(problem, TransportError):
        return Phase.DOWN
    return Phase.NEEDS_LOGIN if isinstance(problem, NeedsUser) else Phase.LOGIN_REFUSED


class LinkMachine:
    """Owns the current state. Any thread may read `state`, and may change it by `note`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.state = LinkState()
        self.wake = threading.Event()  # for the thread that reconnects
        self._clock, self._lock = clock, threading.Lock()

    def note(self, event: LinkEvent, detail: str | SpmdError | None = None) -> LinkState:
        with self._lock:
            state = self.state = transition(self.state, event, detail, self._clock())
        if event in (LinkEvent.DROPPED, LinkEvent.CLOSED):
            self.wake.set()
        return state
