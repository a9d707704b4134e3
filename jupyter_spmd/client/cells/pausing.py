"""Holding a running loop between two steps, while the notebook has its ranks do something else."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from ...protocol import messages
from ...protocol.errors import Code, Interrupted, SpmdError
from ...protocol.ranks import Ranks, name_ranks
from ..connection.requests import Exchange, HubConnection, LinkLost

_RENEW_EVERY_S = 2.0
_SAY_AFTER_S = 2.0

Result = TypeVar("Result")


@contextlib.contextmanager
def between_steps(
    connection: HubConnection, ranks: Ranks, needs_steps: bool = False, with_gradients: bool = False
) -> Iterator[messages.LoopPaused]:
    """All ranks of the cells that these are busy with pause. The hub ends that if we fall silent.

    With `needs_steps`, ranks that have no optimizer are refused and not waited for.
    `with_gradients`, they pause just before their optimizer steps.
    """
    over = threading.Event()

    def renew() -> None:
        with contextlib.suppress(LinkLost):
            while not over.wait(_RENEW_EVERY_S):
                connection.send(messages.RenewPause())

    threading.Thread(target=renew, name="spmd-pause", daemon=True).start()
    try:
        with connection.exchange() as exchange:
            exchange.send(messages.PauseLoop(ranks, needs_steps, with_gradients))
            paused = _wait(connection, exchange, ranks)
        yield paused
    finally:
        over.set()
        with contextlib.suppress(LinkLost):
            connection.send(messages.ResumeLoop())


def _wait(connection: HubConnection, exchange: Exchange, ranks: Ranks) -> messages.LoopPaused:
    try:
        while not (frame := exchange.wait(_SAY_AFTER_S)):
            connection.ui.frontend.progress(
                f"Waiting for the end of a step on {name_ranks(ranks)}. A loop with no optimizer "
                "marks its steps with spmd_step(). Interrupt to stop waiting."
            )
    except KeyboardInterrupt:
        raise Interrupted("No longer waiting for a step. The loop runs on.") from None
    finally:
        connection.ui.frontend.progress("", final=True)
    assert isinstance(frame.message, messages.LoopPaused)
    return frame.message


def when_free(
    connection: HubConnection,
    ranks: Ranks,
    work: Callable[[], Result],
    with_gradients: bool = False,
) -> Result:
    """At once if the ranks are idle, and else between two steps of their loop."""
    try:
        return work()
    except SpmdError as refusal:
        if refusal.code is not Code.BUSY:
            raise
    with contextlib.ExitStack() as pause:
        try:
            pause.enter_context(between_steps(connection, ranks, True, with_gradients))
        except SpmdError as problem:
            if problem.code is not Code.LOOP_ENDED:
                raise
        return work()
