"""Calling a procedure on the ranks, for features that need only its results."""

from __future__ import annotations

from typing import TypeVar

from ...output.transcript import Transcript
from ...protocol import messages
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.events import RankState
from ...protocol.ranks import Ranks, name_ranks
from ...protocol.work import Procedure
from ..connection.requests import HubConnection
from ..ui.frontend import View
from .follower import Follower

_MAX_PROBLEMS_SHOWN = 8

Result = TypeVar("Result")


class CallFailed(SpmdError):
    """On some rank. Its message does not say what the call was for."""


def call(
    connection: HubConnection, ranks: Ranks, procedure: Procedure[Result], at_once: bool = False
) -> dict[int, Result]:
    """By rank, unless the procedure returns nothing. `at_once`, it runs beside a cell."""
    follower = Follower(connection, View())
    transcript = follower.follow(messages.Run(ranks, procedure.as_call(), at_once=at_once))
    if follower.interrupts or transcript.ranks_in(RankState.INTERRUPTED):
        raise Interrupted("It was interrupted before its end.")
    if problems := describe_problems(transcript):
        codes = (failure.code for failure in transcript.failures.values())
        raise CallFailed(problems, code=next(filter(None, codes), None))
    return procedure.read_results(transcript.results)


def describe_problems(transcript: Transcript) -> str:
    rows = (transcript.tracebacks() + transcript.waits())[:_MAX_PROBLEMS_SHOWN]
    return "\n".join(f"On {name_ranks(row.ranks)}: {row.text}." for row in rows)
