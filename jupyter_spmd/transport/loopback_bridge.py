"""Giving ZeroMQ, which can only dial an address, a byte stream. Two threads for each."""

from __future__ import annotations

import contextlib
import socket
import threading
import time

from .base import ByteStream, Route

_ACCEPT_TIMEOUT_S = 30
_READ_BYTES = 2**18


def bridge(stream: ByteStream) -> Route:
    """An address whose first connection is joined to `stream`. When one ends, so does the other.

    What crosses it is encrypted end to end, so a stranger who came first would gain nothing.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    route = Route(listener.getsockname())
    ends = (listener, stream, route)
    threading.Thread(target=_join, args=ends, name="spmd-bridge", daemon=True).start()
    return route


def _join(listener: socket.socket, stream: ByteStream, route: Route) -> None:
    listener.settimeout(_ACCEPT_TIMEOUT_S)
    with contextlib.suppress(OSError, EOFError), contextlib.closing(stream):
        with listener:
            connection, _ = listener.accept()
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_send_on, args=(connection, stream), daemon=True).start()
            try:
                while data := stream.recv(_READ_BYTES):
                    route.heard_at = time.monotonic()
                    connection.sendall(data)
            finally:
                connection.shutdown(socket.SHUT_RDWR)  # wakes the other thread


def _send_on(connection: socket.socket, stream: ByteStream) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.closing(stream):
        while data := connection.recv(_READ_BYTES):
            stream.sendall(data)
