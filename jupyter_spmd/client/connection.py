"""The notebook's link to the hub.

One background thread owns the socket and sorts replies into the inbox of each request. Other
threads send through an in-process queue, so an interrupt never tears a message.
"""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import zmq

from ..protocol import link
from ..protocol.codec import Frame, Message, decode, encode
from ..protocol.errors import SpmdError
from ..protocol.messages import Ending, Refused

_WAKE_S = 0.2  # Windows delivers an interrupt only between waits
_REPLY_TIMEOUT_S = 60

Reply = TypeVar("Reply", bound=Message)


class LinkLost(Exception):
    """Callers find out why, and tell the user."""


class EarlierFailure(SpmdError):
    """A cell was refused because of this task, which ran in the background."""

    def __init__(self, reason: str, task: int) -> None:
        super().__init__(reason)
        self.task = task


class Exchange:
    """Requests that share a number, and the replies to them."""

    def __init__(self, connection: HubConnection, number: int) -> None:
        self._connection, self._number = connection, number
        self.inbox: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()

    def send(self, message: Message, payload: bytes = b"") -> None:
        self._connection.send(message, self._number, payload)

    def poll(self, timeout: float) -> Frame | None:
        """The next reply, or None if there is none in time or `wake` was called."""
        try:
            frame = self.inbox.get(timeout=0 if self._connection.lost else timeout)
        except queue.Empty:
            if self._connection.lost:
                raise LinkLost from None
            return None
        if frame and isinstance(refusal := frame.message, Refused):
            if refusal.failed_task:
                raise EarlierFailure(refusal.reason, refusal.failed_task)
            raise SpmdError(refusal.reason)
        return frame

    def wait(self, timeout: float) -> Frame | None:
        deadline = time.monotonic() + timeout
        while not (frame := self.poll(_WAKE_S)) and time.monotonic() < deadline:
            pass
        return frame

    def receive(self, timeout: float = _REPLY_TIMEOUT_S) -> Frame:
        if frame := self.wait(timeout):
            return frame
        raise SpmdError(f"The allocation did not answer within {timeout:.0f} s. Try again.")

    def wake(self) -> None:
        """Safe to call from a signal handler."""
        self.inbox.put(None)


class HubConnection:
    def __init__(self, address: tuple[str, int], secret: str) -> None:
        self.lost = False
        self.ending: str | None = None  # why the hub said that it was ending
        self._numbers = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self._sending = threading.Lock()
        self._context = zmq.Context()
        self._outbox, self._outgoing = (
            self._context.socket(zmq.PAIR),
            self._context.socket(zmq.PAIR),
        )
        self._outbox.hwm = self._outgoing.hwm = 0
        self._outgoing.bind("inproc://outbox")
        self._outbox.connect("inproc://outbox")
        self._socket = self._context.socket(zmq.DEALER)
        self._monitor = link.connect(self._socket, address, secret, link.NOTEBOOK_PATIENCE_S)
        self._thread = threading.Thread(target=self._serve, name="spmd-link", daemon=True)
        self._thread.start()

    def send(self, message: Message, number: int = 0, payload: bytes = b"") -> None:
        frame = encode(message, number, payload)
        with self._sending:
            if self.lost:
                raise LinkLost
            self._outbox.send(frame)

    @contextmanager
    def exchange(self) -> Iterator[Exchange]:
        number = next(self._numbers)
        try:
            yield self._exchanges.setdefault(number, Exchange(self, number))
        finally:
            self._exchanges.pop(number, None)

    def call(
        self, request: Message, expected: type[Reply], timeout: float = _REPLY_TIMEOUT_S
    ) -> Reply:
        with self.exchange() as exchange:
            exchange.send(request)
            reply = exchange.receive(timeout).message
        assert isinstance(reply, expected)
        return reply

    def close(self) -> None:
        with self._sending:
            if not self.lost:
                self._outbox.send(b"")
        self._thread.join()

    def _serve(self) -> None:
        poller = zmq.Poller()
        for socket in (self._socket, self._outgoing, self._monitor):
            poller.register(socket, zmq.POLLIN)
        try:
            while True:
                readable = dict(poller.poll())
                if self._outgoing in readable:
                    if not (frame := self._outgoing.recv()):
                        break
                    self._socket.send(frame, zmq.DONTWAIT)
                if self._socket in readable:
                    self._deliver(decode(self._socket.recv()))
                elif self._monitor in readable and not self._socket.poll(0):
                    break
        except zmq.Again:
            pass  # the link went between the poll and the send
        finally:
            with self._sending:
                self.lost = True
                self._context.destroy(linger=0)
            for exchange in list(self._exchanges.values()):
                exchange.wake()

    def _deliver(self, frame: Frame) -> None:
        if isinstance(frame.message, Ending):
            self.ending = frame.message.reason
        elif exchange := self._exchanges.get(frame.number):
            exchange.inbox.put(frame)
