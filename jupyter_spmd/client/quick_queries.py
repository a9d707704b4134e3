"""What can be learnt of the held allocation at a keystroke: no login, and no long wait."""

from __future__ import annotations

import enum
import time

from ..protocol.completion import Found, Lookup, Question
from ..protocol.errors import SpmdError
from ..protocol.ranks import select_ranks
from . import session
from .connection.job_link import JobLink
from .connection.requests import LinkLost

_PATIENCE_S = 0.7  # JupyterLab gives a completer one second
# Requests queue in the kernel ahead of the next cell, so silence is waited out only now and then.
_SHORT_PATIENCE_S = 0.05
_SHORT_FOR_S = 3.0

_silent_until = 0.0
_given_up: JobLink | None = None


class Holding(enum.Enum):
    NOTHING = "nothing"  # yet, or since the user gave it back
    RANKS = "ranks"
    ENDED = "ended"  # without the user's asking


def holding() -> Holding:
    if (link := session.latest_link()) is None:
        return Holding.NOTHING
    if not link.ended:
        return Holding.RANKS
    return Holding.NOTHING if link.released or link is _given_up else Holding.ENDED


def give_up() -> None:
    """The user wants no more of the allocation, even if it had ended by itself."""
    global _given_up
    _given_up = session.latest_link()


def look_up(question: Question, ranks: str) -> Found:
    """One rank's answer, or an empty one if there is none to be had at once."""
    global _silent_until
    link = session.latest_link()
    if not link or link.ended or not (connection := link.last_connection):
        return Found()
    if not connection.is_up:
        return Found()
    patient = time.monotonic() > _silent_until
    try:
        lookup = Lookup(select_ranks(ranks, link.world_size, link.procs), question)
        with connection.exchange() as exchange:
            exchange.send(lookup)
            frame = exchange.poll(_PATIENCE_S if patient else _SHORT_PATIENCE_S)
    except (LinkLost, SpmdError):  # running the cell will say what is wrong
        return Found()
    if frame and isinstance(frame.message, Found):
        _silent_until = 0.0
        return frame.message
    if patient:
        _silent_until = time.monotonic() + _SHORT_FOR_S
    return Found()
