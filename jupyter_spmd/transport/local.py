"""The notebook's own machine."""

from __future__ import annotations

import socket
import subprocess
import threading

from .base import ByteStream, Route, TransportError
from .subprocess_stream import SocketStream

_CONNECT_TIMEOUT_S = 5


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
            # In a session of its own, it is spared Jupyter's interrupt, which goes to a group.
            fd = theirs.fileno()
            bash = subprocess.Popen(
                ["bash", "--norc"], stdin=fd, stdout=fd, stderr=fd, start_new_session=True
            )
        threading.Thread(target=bash.wait, name="spmd-reaper", daemon=True).start()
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
