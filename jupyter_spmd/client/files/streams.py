"""The notebook's end of the pipes to the agents. One thread for each connection serves them all."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...protocol.errors import SpmdError
from ...protocol.streams import Errand, PipeOpened
from ...transfer.streams import Pipe, PipeBroken, Pipes
from ..connection.job_link import Attachment
from ..connection.requests import HubConnection, LinkLost

NOT_CONNECTED = "The connection to the allocation is down. If that lasts, run %spmd_status."
_IDLE_S = 3600  # losing the connection wakes the thread


class Dispatcher:
    def __init__(self, connection: HubConnection) -> None:
        self.connection = connection
        self._pipes = Pipes(self._send, connection.minder.attend)
        self._open = contextlib.ExitStack()
        self._exchange = self._open.enter_context(connection.exchange())
        threading.Thread(target=self._serve, name="spmd-errands", daemon=True).start()

    @contextlib.contextmanager
    def open(self, request: PipeOpened) -> Iterator[Pipe]:
        request = replace(request, pipe=secrets.token_hex(8))
        with contextlib.closing(self._pipes.open(request.node, request.pipe)) as pipe:
            self._send(request, b"")
            if self.connection.lost:  # and the thread may have gone before this pipe was there
                pipe.close(NOT_CONNECTED)
            yield pipe

    def _send(self, message: Errand, payload: bytes) -> None:
        with contextlib.suppress(LinkLost):  # the thread breaks every pipe at that
            self._exchange.send(message, payload)

    def _serve(self) -> None:
        with self._open:
            while True:
                try:
                    frame = self._exchange.poll(_IDLE_S)
                except LinkLost:
                    self._pipes.break_all(NOT_CONNECTED)
                    return
                except SpmdError as refusal:  # the hub takes errands from one notebook only
                    self._pipes.break_all(str(refusal))
                    continue
                if frame and isinstance(frame.message, Errand):
                    self._pipes.deliver(frame.message, frame.payload)


class Errands:
    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self.synced: dict[Path, str] = {}  # local files that the ranks have, with their stamps
        self._latest: Dispatcher | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def connected(self, feature: str) -> Iterator[Dispatcher]:
        with self.attachment.connected() as connection:
            self.attachment.require(1, feature)
            try:
                yield self._on(connection)
            except PipeBroken as error:
                if not error.is_answer:
                    connection.minder.wait_for_last_word()
                if connection.ending:
                    connection.close()
                if connection.lost:
                    raise LinkLost from None  # for the attachment to find out why
                raise SpmdError(str(error)) from None

    def current(self) -> Dispatcher:
        """For background threads, which must not log in."""
        if (connection := self.attachment.last_connection) is None or not connection.is_up:
            raise PipeBroken(NOT_CONNECTED)
        return self._on(connection)

    def _on(self, connection: HubConnection) -> Dispatcher:
        with self._lock:
            if self._latest is None or self._latest.connection is not connection:
                self._latest = Dispatcher(connection)
            return self._latest
