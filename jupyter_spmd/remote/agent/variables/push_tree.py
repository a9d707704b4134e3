"""A node's part in a large push: it stores what comes by a lane, and passes it down a tree."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable

from ....protocol.codec import decode, encode
from ....protocol.transfers import OFFSET, Door, PushOpened
from ....transfer.direct import Lane

_BUFFER_BYTES = 2**18
_CONNECT_TIMEOUT_S = 2


def receive(
    lane: Lane, total: int, certificate: str, store: Callable[[memoryview, int], None]
) -> None:
    """Confirms it once this node and all those after it have the whole."""
    orders = decode(lane.take(*OFFSET.unpack(lane.take(OFFSET.size)))).message
    assert isinstance(orders, PushOpened)
    position, buffer = orders.stored, memoryview(bytearray(_BUFFER_BYTES))
    with contextlib.ExitStack() as opened:
        onward = []
        for first, *rest in filter(None, (orders.doors[::2], orders.doors[1::2])):
            onward.append(opened.enter_context(_enter(first, certificate, lane)))
            theirs = encode(PushOpened(tuple(rest), position))
            onward[-1].write(OFFSET.pack(len(theirs)) + theirs)
        while position < total:
            piece = buffer[: lane.readinto(buffer[: total - position])]
            for each in onward:
                each.write(piece)
            store(piece, position)
            position += len(piece)
        for each in onward:
            each.take(1)
    lane.write(b".")


def _enter(door: Door, certificate: str, source: Lane) -> Lane:
    """The agent's loop waits for this thread when it drops the push, so no wait is long."""
    for host in door.hosts:
        if not source.is_hopeful():
            break
        with contextlib.suppress(OSError):
            link = socket.create_connection((host, door.port), _CONNECT_TIMEOUT_S)
            return Lane(link, source.is_hopeful).enter(door, certificate)
    raise ConnectionError(f"{door.hosts[0]} cannot be reached")
