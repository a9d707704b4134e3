"""Byte streams between the notebook and the agents, the same at both ends.

One thread delivers what arrives and never waits. Each stream has one reader and one writer, which
block. Two limits hold a writer back. One is on what all streams together have in the link, so that
an interrupt never waits behind much. The other is on what each stream has unread, so that a slow
reader stops no other.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import replace

from ..protocol.errors import SpmdError
from ..protocol.streams import StreamClosed, StreamCredit, StreamData, StreamMessage

CHUNK_BYTES = 2**17
IN_FLIGHT_BYTES = 2 * 2**20
UNREAD_BYTES = 2 * 2**20
_WAKE_S = 0.2  # Windows delivers an interrupt only between waits


class StreamBroken(SpmdError):
    """The other end has gone, or has given up for the reason stated."""

    def __init__(self, problem: str, is_answer: bool = False) -> None:
        super().__init__(problem or "The other end stopped before it was done. Try again.")
        self.is_answer = is_answer


class Streams:
    """Owns the open streams at one end of the link, and their shared credit."""

    def __init__(
        self,
        send: Callable[[StreamMessage, bytes], None],
        attend: Callable[[], object] = lambda: None,
    ) -> None:
        """`attend` is called again and again by a thread that waits."""
        self.send, self.attend = send, attend
        self.credited = threading.Condition()
        self.in_flight = 0
        self._open: dict[str, Stream] = {}

    def open(self, node: int, name: str) -> Stream:
        return self._open.setdefault(name, Stream(self, node, name))

    def forget(self, name: str) -> bool:
        """Whether it was open."""
        return self._open.pop(name, None) is not None

    def deliver(self, message: StreamMessage, payload: bytes) -> None:
        if stream := self._open.get(message.stream):
            stream.deliver(message, payload)

    def break_all(self, problem: str) -> None:
        for stream in list(self._open.values()):
            stream.close(problem)


class Stream:
    """Owns the unread data and the credit of one stream."""

    def __init__(self, streams: Streams, node: int, name: str) -> None:
        self._streams, self.node, self._name = streams, node, name
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._in_flight = self._unread = self._uncredited = 0
        self._closed: StreamClosed | None = None
        self.written = threading.Event()  # nothing more will be

    def read(self) -> bytes:
        """Part of what the other end wrote, or nothing at the end of that."""
        while True:
            self._streams.attend()
            with contextlib.suppress(queue.Empty):
                data = self._inbox.get(timeout=_WAKE_S)
                break
        if data is None:
            self._inbox.put(None)
            raise self._broken()
        self._uncredited += len(data)
        if self._uncredited >= CHUNK_BYTES:
            self._send(StreamCredit(node=self.node, read=self._uncredited))
            self._uncredited = 0
        return data

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            while not self._take_credit(len(chunk)):
                self._streams.attend()
            self._send(StreamData(node=self.node), chunk)

    def end_writing(self) -> None:
        self._send(StreamData(node=self.node))
        self.written.set()

    def close(self, problem: str = "", is_answer: bool = False) -> None:
        """The other end still gets all that was written. Any thread may call this, and again."""
        closed = StreamClosed(
            node=self.node, stream=self._name, problem=problem, is_answer=is_answer
        )
        if self._shut(closed):
            self._streams.send(closed, b"")

    def deliver(self, message: StreamMessage, payload: bytes) -> None:
        match message:
            case StreamData():
                if payload:
                    self._send(StreamCredit(node=self.node, arrived=len(payload)))
                self._inbox.put(payload)
            case StreamCredit():
                with self._streams.credited:
                    if not self._closed:
                        self._count(in_flight=-message.arrived, unread=-message.read)
            case StreamClosed():
                self._shut(message)

    def _take_credit(self, size: int) -> bool:
        with self._streams.credited:
            if self._closed:
                raise self._broken()
            if self._streams.in_flight >= IN_FLIGHT_BYTES or self._unread >= UNREAD_BYTES:
                self._streams.credited.wait(_WAKE_S)
                return False
            self._count(in_flight=size, unread=size)
            return True

    def _broken(self) -> StreamBroken:
        assert self._closed is not None
        return StreamBroken(self._closed.problem, self._closed.is_answer)

    def _shut(self, closed: StreamClosed) -> bool:
        with self._streams.credited:
            if not self._streams.forget(self._name):
                return False
            self._closed = closed
            self._count(in_flight=-self._in_flight, unread=-self._unread)
        self._inbox.put(None)
        self.written.set()
        return True

    def _count(self, in_flight: int, unread: int) -> None:
        self._in_flight += in_flight
        self._streams.in_flight += in_flight
        self._unread += unread
        if in_flight <= 0:
            self._streams.credited.notify_all()

    def _send(self, message: StreamMessage, payload: bytes = b"") -> None:
        if not self._closed:
            self._streams.send(replace(message, stream=self._name), payload)
