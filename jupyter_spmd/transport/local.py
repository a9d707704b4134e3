"""The notebook's own machine."""

from __future__ import annotations

import socket
import subprocess
import threading
from typing import Any

from .base import ByteStream, Route, TransportError
from .subprocess_stream import SocketStream

_CONNECT_TIMEOUT_S = 5


def start_detached(command: list[str], **options: Any) -> int:
    """Start a process that Jupyter's interrupt, which goes to a whole group, does not reach."""
    process = subprocess.Popen(command, stderr=subprocess.STDOUT, start_new_session=True, **options)
    threading.Thread(target=process.wait, name="spmd-reaper", daemon=True).start()
    return process.pid


class LocalTransport:
    name = "this machine"

    def log_in(self) -> None:
        pass

    def answers(self) -> bool:
        return True

    def open_shell(self) -> ByteStream:
        ours, theirs = socket.socketpair()
        with theirs:
            # Given a socket, bash would take itself for a remote login and read ~/.bashrc.
            start_detached(["bash", "--norc"], stdin=theirs, stdout=theirs)
        return SocketStream(ours)

    def route(self, host: str, port: int) -> Route:
        try:
            with socket.socket() as probe:
                probe.settimeout(_CONNECT_TIMEOUT_S)
                probe.connect((host, port))
                return Route((probe.getpeername()[0], port))
        except OSError as error:
            raise TransportError(f"{host}:{port}: {error.strerror or error}") from error

    def close(self) -> None:
        pass
