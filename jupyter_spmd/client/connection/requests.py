"""The notebook's requests to the hub, and the sorting of replies into the inbox of each."""

from __future__ import annotations

import itertools
import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from ...protocol.codec import Frame, Message, decode, encode
from ...protocol.errors import EarlierFailure, Interrupted, SpmdError
from ...protocol.messages import (
    Attached,
    ControlTaken,
    Ending,
    GetShape,
    Refused,
    Release,
    Restart,
    Run,
)
from ...transport.base import Route
from .hub_socket import HubSocket
from .job_monitor import JobMonitor
from .link_state import LinkEvent, LinkMachine, Phase
from .waiter import Waiter

_WAKE_S = 0.2  # Windows delivers an interrupt only between waits
_REPLY_TIMEOUT_S = 60
# These must not happen hours after the user has stopped waiting.
_WITH_SIDE_EFFECTS = (Run, Restart, Release)

Reply = TypeVar("Reply", bound=Message)


class LinkLost(Exception):
    """For good. Callers find out why, and tell the user."""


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
            if self._connection.lost and self.inbox.empty():
                raise LinkLost from None
            return None
        if frame and isinstance(refusal := frame.message, Refused):
            if refusal.failed_task:
                raise EarlierFailure(refusal.reason, refusal.failed_task)
            raise SpmdError(refusal.reason, code=refusal.code)
        return frame

    def wait(self, timeout: float) -> Frame | None:
        """Time that the user spends waiting for the link does not count."""
        deadline = time.monotonic() + timeout
        while True:
            if self._connection.waiter.attend():
                deadline = time.monotonic() + timeout
            if (frame := self.poll(_WAKE_S)) or time.monotonic() >= deadline:
                return frame

    def receive(self, timeout: float = _REPLY_TIMEOUT_S) -> Frame:
        if frame := self.wait(timeout):
            return frame
        raise SpmdError(f"The allocation did not answer within {timeout:.0f} s. Try again.")

    def wake(self) -> None:
        """Safe to call from a signal handler."""
        self.inbox.put(None)


class HubConnection:
    """One conversation with the hub. While the link is got back, replies merely take longer.

    It owns the open exchanges. Any thread may make requests, and the socket's delivers replies.
    """

    def __init__(
        self, route: Route, secret: str, machine: LinkMachine, monitor: JobMonitor, waiter: Waiter
    ) -> None:
        self._machine, self.monitor, self.waiter, self.ui = machine, monitor, waiter, waiter.ui
        self._numbers = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self.socket = HubSocket(secret, self, machine)
        self.socket.dial(route)

    @property
    def lost(self) -> bool:
        return self.socket.is_closed

    @property
    def is_up(self) -> bool:
        return not self.lost and self._machine.state.phase in (Phase.ATTACHING, Phase.CONNECTED)

    @property
    def ending(self) -> str | None:
        """Why the hub has said that it is ending."""
        return self._machine.state.hub_ending

    def send(self, message: Message, number: int = 0, payload: bytes = b"") -> None:
        if not self.socket.send(encode(message, number, payload)):
            raise LinkLost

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
        if isinstance(request, _WITH_SIDE_EFFECTS):
            self.confirm()
        with self.exchange() as exchange:
            exchange.send(request)
            try:
                reply = exchange.receive(timeout).message
            except KeyboardInterrupt:
                if isinstance(request, _WITH_SIDE_EFFECTS) and not self.is_up:
                    raise Interrupted(
                        "No longer waiting. The link dropped after the request was sent, so it "
                        "may yet be carried out. %spmd_status will tell."
                    ) from None
                raise
        assert isinstance(reply, expected)
        return reply

    def confirm(self) -> None:
        """Wait for a round trip. What is sent into an unnoticed cut cannot be taken back."""
        try:
            self.call(GetShape(), Attached)
        except KeyboardInterrupt:
            raise Interrupted(
                "No longer waiting. Nothing was done, and the ranks run on."
            ) from None

    def close(self) -> None:
        self.socket.close()

    def deliver(self, data: bytes) -> None:
        frame = decode(data)
        if isinstance(frame.message, Ending):
            self._machine.note(LinkEvent.HUB_IS_ENDING, frame.message.reason)
        elif isinstance(frame.message, ControlTaken):
            self._machine.note(LinkEvent.CONTROL_TAKEN)
        elif exchange := self._exchanges.get(frame.number):
            exchange.inbox.put(frame)

    def should_resend(self, data: bytes) -> bool:
        message, number, _ = decode(data)
        return number in self._exchanges or not isinstance(message, _WITH_SIDE_EFFECTS)

    def closed(self) -> None:
        for exchange in list(self._exchanges.values()):
            exchange.wake()
