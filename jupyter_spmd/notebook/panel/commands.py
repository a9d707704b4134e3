"""The JupyterLab extension's commands. Each returns what happened, as a sentence."""

from __future__ import annotations

import _thread
import time
from collections.abc import Callable

from ...client import session
from ...client.connection.job_link import JobLink
from ...protocol import messages
from ...protocol.errors import SpmdError
from ...protocol.ranks import name_ranks
from .channel import Json


def carry_out(request: Json) -> str:
    """Only on the allocation that the user was looking at, and only while they expect it."""
    action, expires = request.get("action"), request.get("expires")
    if not (isinstance(action, str) and action in _COMMANDS and isinstance(expires, int | float)):
        raise SpmdError(
            "The kernel does not know this command. Install the same version of jupyter_spmd for "
            "the kernel and for Jupyter."
        )
    if time.time() > expires:
        raise SpmdError("Nothing was done: the command reached the kernel too late. Try again.")
    link = session.default.link
    if not link or link.ended or link.job.record.id != request.get("allocation"):
        raise SpmdError("Nothing was done: this kernel no longer holds that allocation.")
    return _COMMANDS[action](link)


def _interrupt(link: JobLink) -> str:
    with link.connected() as connection:
        if not connection.call(messages.FindRunning(), messages.CellFound).running:
            if not link.ui.frontend.prompt:
                return "No cell is running on the ranks."
            _thread.interrupt_main()
            return "The prompt was ended."
        connection.send(messages.Interrupt())
        # Interrupt has no reply, so it is this one that shows that the hub has had it.
        connection.call(messages.FindRunning(), messages.CellFound)
    link.ui.frontend.withdraw_prompt()
    return "The ranks were sent an interrupt."


def _background(link: JobLink) -> str:
    if not link.ui.frontend.send_to_background():
        raise SpmdError("The notebook is not waiting for a cell on the ranks.")
    return "The cell runs on in the background. %spmd_output follows it."


def _restart(link: JobLink) -> str:
    link.restart(messages.Restart(cold=False))
    link.ui.frontend.withdraw_prompt()
    return f"Restarted, with fresh {name_ranks(range(link.world_size))}."


def _deallocate(link: JobLink) -> str:
    link.release()
    link.ui.frontend.withdraw_prompt()
    return f"{link.job.title} was released."


_COMMANDS: dict[str, Callable[[JobLink], str]] = {
    "interrupt": _interrupt,
    "background": _background,
    "restart": _restart,
    "deallocate": _deallocate,
}
