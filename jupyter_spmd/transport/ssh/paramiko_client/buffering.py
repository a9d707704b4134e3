"""Fewer system calls under paramiko, which by itself makes four for each packet of 32 kB."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator

_READ_BYTES = 2**18


class BufferedLink:
    """As much of a socket as paramiko needs. One thread reads, and any may write."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.settimeout, self.close = connection.settimeout, connection.close
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._unread = self._buffer[:0]
        self._writing = threading.Lock()
        self._gatherers: set[int] = set()
        self._unsent = bytearray()

    @property
    def _closed(self) -> bool:
        return self._socket.fileno() < 0

    def recv(self, size: int) -> bytes:
        unread = self._unread or self._buffer[: self._socket.recv_into(self._buffer)]
        self._unread = unread[size:]
        return bytes(unread[:size])

    def send(self, data: bytes) -> int:
        with self._writing:
            if threading.get_ident() in self._gatherers:
                self._unsent += data
                return len(data)
            self._flush()
            return self._socket.send(data)

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """What this thread sends goes out together. It must not wait for an answer meanwhile."""
        self._gatherers.add(threading.get_ident())
        try:
            yield
        finally:
            self._gatherers.remove(threading.get_ident())
            while self._unsent:
                with self._writing, contextlib.suppress(TimeoutError):  # paramiko's is 0.1 s
                    self._flush()

    def _flush(self) -> None:
        while self._unsent:
            del self._unsent[: self._socket.send(self._unsent)]
