"""Joining a connection to a stream, with a thread for each direction."""

from __future__ import annotations

import contextlib
import socket
import threading

from .streams import CHUNK_BYTES, Stream, StreamBroken

_LAST_WORDS_S = 2  # a peer that stops reading may have said why, as with HTTP's 413


def splice(connection: socket.socket, stream: Stream) -> None:
    """Returns once both directions have ended, or either end has gone."""
    connection.settimeout(None)
    outward = threading.Thread(
        target=_send_on, args=(connection, stream), name="spmd-forward", daemon=True
    )
    outward.start()
    try:
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := stream.read():
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        stream.written.wait()
    except OSError:
        stream.written.wait(_LAST_WORDS_S)
    except StreamBroken:
        pass
    finally:
        stream.close()
        hang_up(connection)
        outward.join(_LAST_WORDS_S)  # before the caller closes the socket under it


def hang_up(connection: socket.socket) -> None:
    """Unlike closing it, this wakes the threads that wait on it."""
    with contextlib.suppress(OSError):  # the peer was first
        connection.shutdown(socket.SHUT_RDWR)


def _send_on(connection: socket.socket, stream: Stream) -> None:
    try:
        while data := connection.recv(CHUNK_BYTES):
            stream.write(data)
        stream.end_writing()
    except (OSError, StreamBroken):
        stream.close()
