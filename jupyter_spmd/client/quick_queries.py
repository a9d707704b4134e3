"""What can be learnt of the held allocation at a keystroke: no login, and no long wait."""

from __future__ import annotations

import time

from ..protocol.completion import Found, Lookup, Question
from ..protocol.errors import SpmdError
from ..protocol.ranks import select_ranks
from .connection.requests import LinkLost
from .session import Session

_PATIENCE_S = 0.7  # JupyterLab gives a completer one second
# Requests queue in the kernel ahead of the next cell, so silence is waited out only now and then.
_SHORT_PATIENCE_S = 0.05
_SHORT_FOR_S = 3.0


def look_up(session: Session, question: Question, ranks: str) -> Found:
    """One rank's answer, or an empty one if there is none to be had at once."""
    link = session.link
    if not link or link.ended or not (connection := link.last_connection):
        return Found()
    if not connection.is_up:
        return Found()
    patient = time.monotonic() > session.impatient_until
    try:
        lookup = Lookup(select_ranks(ranks, link.world_size, link.procs), question)
        with connection.exchange() as exchange:
            exchange.send(lookup)
            frame = exchange.poll(_PATIENCE_S if patient else _SHORT_PATIENCE_S)
    except (LinkLost, SpmdError):  # running the cell will say what is wrong
        return Found()
    if frame and isinstance(frame.message, Found):
        session.impatient_until = 0.0
        return frame.message
    if patient:
        session.impatient_until = time.monotonic() + _SHORT_FOR_S
    return Found()
