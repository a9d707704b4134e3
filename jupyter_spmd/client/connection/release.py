"""Asking the hub to end. Only it knows whether another notebook has taken control."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from ...protocol import messages
from .link_state import LinkMachine
from .requests import HubConnection, LinkLost

_TIMEOUT_S = 30
_WAKE_S = 0.2


def ask_hub_to_end(
    connection: HubConnection, machine: LinkMachine, dial_anew: Callable[[], bool]
) -> bool:
    """Returns whether it has. If not, the cluster can be reached and the hub cannot."""
    with contextlib.suppress(LinkLost):
        if _answers(connection, lambda: connection.is_up) or _reconnects(
            connection, machine, dial_anew
        ):
            with connection.exchange() as exchange:
                exchange.send(messages.Release())
                deadline = time.monotonic() + _TIMEOUT_S
                while (connection.is_up or connection.ending) and time.monotonic() < deadline:
                    exchange.poll(_WAKE_S)
    return connection.ending is not None


def _reconnects(
    connection: HubConnection, machine: LinkMachine, dial_anew: Callable[[], bool]
) -> bool:
    with contextlib.ExitStack() as afterwards:
        if connection.ui.is_present():
            connection.ui.frontend.progress(f"{connection.monitor.job.title}: reconnecting…")
            afterwards.callback(connection.ui.frontend.progress, "", final=True)
        return dial_anew() and _answers(connection, lambda: machine.state.is_dialled)


def _answers(connection: HubConnection, may_yet: Callable[[], bool]) -> bool:
    with connection.exchange() as exchange:
        exchange.send(messages.GetShape())
        while may_yet():
            if exchange.poll(_WAKE_S):
                return True
    return False
