"""Nodes' ports on this machine's loopback.

A thread accepts for each port, and each connection has two more. All are daemons.
"""

from __future__ import annotations

import contextlib
import socket
import sys
import threading
import time

from ...protocol.errors import SpmdError
from ...protocol.streams import DialPort
from ...transfer.file_copy import why
from ...transfer.streams import StreamBroken
from ...transfer.tcp_splice import hang_up
from ..connection.streams import Dispatcher, NodeStreams
from ..ui.progress import ProgressLine

MAX_CONNECTIONS = 128  # for each port; more wait their turn
_LOOPBACK = "127.0.0.1"
_START_UP_S = 10  # the cell above has often only just started the server
_RETRY_S = 0.25
_WAKE_S = 0.2
_REQUEST_S = 1


class Forwards:
    """Owns an allocation's forwarded ports. The user's thread calls it."""

    def __init__(self, node_streams: NodeStreams) -> None:
        self._node_streams = node_streams
        self._open: dict[tuple[int, int], _Forward] = {}  # by node and port

    def start(self, port: int, rank: int, quiet: bool) -> str:
        if not isinstance(port, int) or not 0 < port < 2**16:
            raise SpmdError(f"{port!r} is not a port. Give a number from 1 to 65535, such as 6006.")
        link = self._node_streams.link
        with (
            ProgressLine(link.ui, quiet) as progress,
            self._node_streams.connected() as dispatcher,
        ):
            request = DialPort(node=rank // link.procs, port=port)
            name = link.nodes[request.node].name
            host = _wait_for_server(dispatcher, request, name, progress)
            if not (forward := self._open.get((request.node, port))):
                # On the node itself, a forward that took the same port could reach only itself.
                listener = _listen(0 if host == socket.gethostname() else port)
                forward = _Forward(self._node_streams, request, name, listener)
                self._open[request.node, port] = forward
            progress.result = f"{forward}\n`%spmd_forward {port} stop` closes it."
        return forward.url

    def stop(self, port: int | None = None, node: int | None = None) -> list[str]:
        chosen = [key for key in self._open if node in (None, key[0]) and port in (None, key[1])]
        stopped = [self._open.pop(key) for key in chosen]
        for forward in stopped:
            forward.close()
        return [forward.url for forward in stopped]

    def describe(self) -> str:
        lines = "\n".join(map(str, self._open.values()))
        return lines or "No port is forwarded. Name one, as in `%spmd_forward 6006`."


def _wait_for_server(
    dispatcher: Dispatcher, request: DialPort, node: str, progress: ProgressLine
) -> str:
    """Returns the node's host name."""
    deadline = time.monotonic() + _START_UP_S
    while True:
        try:
            with dispatcher.open(request) as stream:
                return stream.read().decode(errors="replace")
        except StreamBroken as error:
            if not error.is_answer:
                raise
            if time.monotonic() > deadline:
                raise SpmdError(
                    f"{error} Start the server there and run this again, or add rank=N if it is "
                    "on another node."
                ) from None
        progress.say(f"Waiting for a server on port {request.port} of {node}…")
        time.sleep(_RETRY_S)


def _listen(port: int) -> socket.socket:
    with contextlib.suppress(OSError):  # taken, or reserved for root
        if sys.platform != "linux":  # which alone refuses a port that is taken on all addresses
            with socket.socket() as trial:
                trial.bind(("", port))
        return socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
    try:
        return socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise SpmdError(f"No port can be opened on this machine ({why(error)}).") from None


class _Forward:
    """Owns one listening socket and its connections, which its own threads serve."""

    def __init__(
        self, node_streams: NodeStreams, request: DialPort, node: str, listener: socket.socket
    ) -> None:
        self._node_streams, self._request = node_streams, request
        self._node, self._listener = node, listener
        self.url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        self._connections: set[socket.socket] = set()
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="spmd-forward", daemon=True)
        self._thread.start()

    def __str__(self) -> str:
        return f"Port {self._request.port} of {self._node} is at {self.url}"

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _is_over(self) -> bool:
        link = self._node_streams.link
        connection = link.last_connection
        return bool(self._closing.is_set() or link.ended or (connection and connection.ending))

    def _accept(self) -> None:
        self._listener.settimeout(_WAKE_S)
        with self._listener:
            while not self._is_over():
                if self._room.acquire(timeout=_WAKE_S) and not self._admit():
                    self._room.release()
        for connection in self._connections.copy():
            hang_up(connection)

    def _admit(self) -> bool:
        try:
            connection, _ = self._listener.accept()
        except TimeoutError:
            return False
        except OSError:  # out of descriptors, for now
            self._closing.wait(_WAKE_S)
            return False
        self._connections.add(connection)
        threading.Thread(
            target=self._serve, args=(connection,), name="spmd-forward", daemon=True
        ).start()
        return True

    def _serve(self, connection: socket.socket) -> None:
        try:
            self._node_streams.splice_to_port(connection, self._request)
        except StreamBroken as error:
            _explain(connection, str(error))
        finally:
            self._connections.discard(connection)
            connection.close()
            self._room.release()


def _explain(connection: socket.socket, problem: str) -> None:
    """A browser is told why, where it would only say that the connection was reset."""
    with contextlib.suppress(OSError):
        connection.settimeout(_REQUEST_S)
        if b" HTTP/1." in connection.recv(2**16).partition(b"\n")[0]:
            head = "HTTP/1.0 502 Bad Gateway\r\nContent-Type: text/plain; charset=utf-8\r\n\r\n"
            connection.sendall(f"{head}{problem}\n".encode(errors="replace"))
