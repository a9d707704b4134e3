"""Giving ZeroMQ, which can only dial an address, a byte stream. Two threads for each."""

from __future__ import annotations

import contextlib
import socket
import threading

from .base import ByteStream

_ACCEPT_TIMEOUT_S = 30
_READ_BYTES = 2**18


def bridge(stream: ByteStream) -> tuple[str, int]:
    """An address whose first connection is joined to `stream`. When one ends, so does the other.

    What crosses it is encrypted end to end, so a stranger who came first would gain nothing.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    address: tuple[str, int] = listener.getsockname()
    threading.Thread(target=_join, args=(listener, stream), name="spmd-bridge", daemon=True).start()
    return address


def _join(listener: socket.socket, stream: ByteStream) -> None:
    listener.settimeout(_ACCEPT_TIMEOUT_S)
    with contextlib.suppress(OSError, EOFError), contextlib.closing(stream):
        with listener:
            connection, _ = listener.accept()
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_send_on, args=(connection, stream), daemon=True).start()
            try:
                _copy(stream, connection)
            finally:
                connection.shutdown(socket.SHUT_RDWR)  # wakes the other thread


def _send_on(connection: socket.socket, stream: ByteStream) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.closing(stream):
        _copy(connection, stream)


def _copy(source: ByteStream, sink: ByteStream) -> None:
    while data := source.recv(_READ_BYTES):
        sink.sendall(data)
