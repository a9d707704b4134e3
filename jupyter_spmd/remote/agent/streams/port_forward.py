"""The node's end of `%spmd_forward`."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Iterator

from ....protocol.errors import SpmdError
from ....transfer.file_copy import why
from ....transfer.streams import Stream
from ....transfer.tcp_splice import splice
from ...common import network

_CONNECT_TIMEOUT_S = 10


def dial(port: int, stream: Stream) -> None:
    with _connect(port) as connection:
        stream.write(socket.gethostname().encode() or b"?")
        splice(connection, stream)


def _connect(port: int) -> socket.socket:
    for host in _own_hosts():
        try:
            connection = socket.create_connection((host, port), _CONNECT_TIMEOUT_S)
        except OSError as error:
            if isinstance(error, TimeoutError) or error.errno == errno.EMFILE:
                raise SpmdError(f"port {port} cannot be reached: {why(error)}.") from None
            continue
        # TCP joins a socket to itself when the port that it picks is the one that it dials.
        with contextlib.suppress(OSError):
            if connection.getsockname() == connection.getpeername():
                connection.close()
                continue
        return connection
    raise SpmdError(f"nothing is listening on port {port}.")


def _own_hosts() -> Iterator[str]:
    yield from (network.LOOPBACK, "::1")
    yield from dict.fromkeys((socket.gethostname(), *network.own_addresses()))
