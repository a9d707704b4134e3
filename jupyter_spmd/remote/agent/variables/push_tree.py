"""A node's part in a large push: it stores what arrives, and passes it down a tree of nodes."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable

from ....protocol.codec import decode, encode
from ....protocol.transfers import OFFSET, Endpoint, PushOpened
from ....transfer.direct import DirectConnection

_BUFFER_BYTES = 2**18
_CONNECT_TIMEOUT_S = 2


def receive(
    direct: DirectConnection, total: int, certificate: str, store: Callable[[memoryview, int], None]
) -> None:
    """Confirms it once this node and all those after it have the whole."""
    orders = decode(direct.take(*OFFSET.unpack(direct.take(OFFSET.size)))).message
    assert isinstance(orders, PushOpened)
    position, buffer = orders.stored, memoryview(bytearray(_BUFFER_BYTES))
    with contextlib.ExitStack() as opened:
        onward = []
        for first, *rest in filter(None, (orders.endpoints[::2], orders.endpoints[1::2])):
            onward.append(opened.enter_context(_enter(first, certificate, direct)))
            theirs = encode(PushOpened(tuple(rest), position))
            onward[-1].write(OFFSET.pack(len(theirs)) + theirs)
        while position < total:
            piece = buffer[: direct.readinto(buffer[: total - position])]
            for each in onward:
                each.write(piece)
            store(piece, position)
            position += len(piece)
        for each in onward:
            each.take(1)
    direct.write(b".")


def _enter(endpoint: Endpoint, certificate: str, source: DirectConnection) -> DirectConnection:
    """The agent's loop waits for this thread when it drops the push, so no wait is long."""
    for host in endpoint.hosts:
        if not source.is_hopeful():
            break
        with contextlib.suppress(OSError):
            link = socket.create_connection((host, endpoint.port), _CONNECT_TIMEOUT_S)
            return DirectConnection(link, source.is_hopeful).enter(endpoint, certificate)
    raise ConnectionError(f"{endpoint.hosts[0]} cannot be reached")
