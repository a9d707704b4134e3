"""The process that writes a node's snapshots, where it holds up no rank and outlives any."""

from __future__ import annotations

import contextlib
import signal

from ..common.socketpair import Channel
from ..messages.snapshots import WriteSnapshot, Written


def main(channel_fd: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the last snapshot comes after that
    from .writing import Writing  # only now, as torch takes seconds

    channel = Channel(int(channel_fd))
    with contextlib.suppress(EOFError, ConnectionError):  # the agent has gone
        while isinstance(order := channel.receive().message, WriteSnapshot):
            problem = ""
            try:
                Writing(order).carry_out()
            except Exception as error:  # noqa: BLE001 - reported; the next one may be written
                problem = _describe(error)
            channel.send(Written(problem))


def _describe(error: BaseException) -> str:
    """When the disk is full, torch raises an error of its own on top of the system's."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return getattr(cause, "strerror", None) or repr(error)
