"""The notebook's end of the streams to the agents. One thread serves all those of a connection."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...protocol.errors import SpmdError
from ...protocol.streams import DialPort, StreamMessage, StreamOpened
from ...transfer.streams import Stream, StreamBroken, Streams
from ...transfer.tcp_splice import splice
from .job_link import JobLink
from .requests import HubConnection, LinkLost

NOT_CONNECTED = "The connection to the allocation is down. If that lasts, run %spmd_status."
_IDLE_S = 3600  # losing the connection wakes the thread


class Dispatcher:
    """Owns the streams of one connection. Any thread opens one, and its own thread delivers."""

    def __init__(self, connection: HubConnection) -> None:
        self.connection = connection
        self._streams = Streams(self._send, connection.waiter.attend)
        self._open = contextlib.ExitStack()
        self._exchange = self._open.enter_context(connection.exchange())
        threading.Thread(target=self._serve, name="spmd-streams", daemon=True).start()

    @contextlib.contextmanager
    def open(self, request: StreamOpened) -> Iterator[Stream]:
        request = replace(request, stream=secrets.token_hex(8))
        with contextlib.closing(self._streams.open(request.node, request.stream)) as stream:
            self._send(request, b"")
            if self.connection.lost:  # and the thread may have gone before this stream was there
                stream.close(NOT_CONNECTED)
            yield stream

    def _send(self, message: StreamMessage, payload: bytes) -> None:
        with contextlib.suppress(LinkLost):  # the thread breaks every stream at that
            self._exchange.send(message, payload)

    def _serve(self) -> None:
        with self._open:
            while True:
                try:
                    frame = self._exchange.poll(_IDLE_S)
                except LinkLost:
                    self._streams.break_all(NOT_CONNECTED)
                    return
                except SpmdError as refusal:  # the hub takes streams from one notebook only
                    self._streams.break_all(str(refusal))
                    continue
                if frame and isinstance(frame.message, StreamMessage):
                    self._streams.deliver(frame.message, frame.payload)


class NodeStreams:
    """Owns the dispatcher of the current connection. Any thread may call it."""

    def __init__(self, link: JobLink) -> None:
        self.link = link
        self.synced: dict[Path, str] = {}  # local files that the ranks have, with their stamps
        self.places: dict[Path, str] = {}  # folders that were synced, and where to
        self._latest: Dispatcher | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def connected(self) -> Iterator[Dispatcher]:
        with self.link.connected() as connection:
            try:
                yield self._on(connection)
            except StreamBroken as error:
                if not error.is_answer:
                    connection.monitor.wait_for_end_reason()
                if connection.ending:
                    connection.close()
                if connection.lost:
                    raise LinkLost from None  # for the link to find out why
                raise SpmdError(str(error)) from None

    def splice_to_port(self, carrier: socket.socket, request: DialPort) -> None:
        """Join a socket to a node's port until either ends. It never logs in, nor prompts."""
        if (connection := self.link.last_connection) is None or not connection.is_up:
            raise StreamBroken(NOT_CONNECTED)
        with self._on(connection).open(request) as stream:
            stream.read()  # the host's name
            splice(carrier, stream)

    def _on(self, connection: HubConnection) -> Dispatcher:
        with self._lock:
            if self._latest is None or self._latest.connection is not connection:
                self._latest = Dispatcher(connection)
            return self._latest
