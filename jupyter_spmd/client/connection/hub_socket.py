"""The socket to the hub, and the next one when that drops.

One background thread owns it. Other threads hand it frames through an in-process queue, so an
interrupt never tears a message.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from typing import Protocol

import zmq

from ...protocol import curve
from ...protocol.replay import Conversation, Parts, read_stamp
from ...transport.base import Route
from .link_state import LinkEvent, LinkMachine

_SILENT_AFTER_S = 5  # the hub sends something every second
_LOST_AFTER_S = 15  # short, because a notebook loses nothing by connecting again
_WATCH_MS = 1_000
_FRAME, _DIAL, _HANG_UP, _CLOSE = b"f", b"d", b"h", b"c"


class Listener(Protocol):
    """Called on the socket's thread."""

    def deliver(self, frame: bytes) -> None: ...

    def should_resend(self, frame: bytes) -> bool:
        """Whether to resend this frame, which a drop may have lost."""

    def closed(self) -> None: ...


class HubSocket:
    """Owns the socket and the conversation, and tells the link's machine what happens to them."""

    def __init__(self, secret: str, listener: Listener, machine: LinkMachine) -> None:
        self._secret, self._listener, self._machine = secret, listener, machine
        self._conversation = Conversation(secrets.token_bytes(16))
        self.is_closed = self._is_silent = False
        self._heard_at = time.monotonic()
        self._has_heard = False  # on this connection
        self._has_hung_up = threading.Event()
        self._sending = threading.Lock()
        self._context = zmq.Context()
        self._orders, self._taken = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._orders.hwm = self._taken.hwm = 0
        self._taken.bind("inproc://orders")
        self._orders.connect("inproc://orders")
        self._poller = zmq.Poller()
        self._poller.register(self._taken, zmq.POLLIN)
        self._socket: zmq.Socket[bytes] | None = None
        self._thread = threading.Thread(target=self._serve, name="spmd-link", daemon=True)
        self._thread.start()

    @property
    def _silence(self) -> float:
        """Bytes count too, as one frame can take minutes on a slow link."""
        return time.monotonic() - max(self._heard_at, self._route.heard_at)

    def send(self, frame: bytes) -> bool:
        return self._order(_FRAME + frame)

    def dial(self, route: Route) -> None:
        self._route, self._heard_at = route, time.monotonic()
        self._machine.note(LinkEvent.DIALLED)
        self._order(_DIAL)

    def hang_up(self) -> None:
        """As if the link had dropped."""
        self._has_hung_up.clear()
        if self._order(_HANG_UP):
            self._has_hung_up.wait()

    def close(self) -> None:
        self._order(_CLOSE)
        self._thread.join()

    def _order(self, order: bytes) -> bool:
        with self._sending:
            if not self.is_closed:
                self._orders.send(order)
            return not self.is_closed

    def _serve(self) -> None:
        try:
            while self._step():
                pass
        finally:
            self._machine.note(LinkEvent.CLOSED)
            with self._sending:
                self.is_closed = True
                self._context.destroy(linger=0)
            self._has_hung_up.set()
            self._listener.closed()

    def _step(self) -> bool:
        readable = dict(self._poller.poll(_WATCH_MS if self._socket else None))
        if self._taken in readable and not self._obey(self._taken.recv()):
            return False
        if self._socket in readable:
            assert self._socket
            return self._hear(*self._socket.recv_multipart())
        is_lost = self._socket and (self._silence > _LOST_AFTER_S or self._monitor in readable)
        if is_lost and self._socket and not curve.is_readable(self._socket):
            return self._drop()
        if self._socket:
            self._note_silence(not self._has_heard or self._silence >= _SILENT_AFTER_S)
        return True

    def _note_silence(self, is_silent: bool) -> None:
        if is_silent != self._is_silent:
            self._is_silent = is_silent
            self._machine.note(LinkEvent.WENT_SILENT if is_silent else LinkEvent.HEARD)

    def _obey(self, order: bytes) -> bool:
        kind, content = order[:1], order[1:]
        if kind == _FRAME:
            self._write(self._conversation.say(content))
        elif kind == _DIAL:
            self._connect()
        elif kind == _HANG_UP:
            goes_on = not self._socket or self._drop()
            self._has_hung_up.set()
            return goes_on
        return kind != _CLOSE

    def _connect(self) -> None:
        self._socket = self._context.socket(zmq.DEALER)
        self._monitor = curve.connect(
            self._socket, self._route, self._secret, curve.NODE_PATIENCE_S
        )
        for socket in (self._socket, self._monitor):
            self._poller.register(socket, zmq.POLLIN)
        self._conversation.connection += 1
        for parts in self._conversation.repeat(self._listener.should_resend):
            self._write(parts)

    def _drop(self) -> bool:
        assert self._socket
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._poller.unregister(socket)
            socket.close(linger=0)
        self._socket, self._has_heard, self._is_silent = None, False, True
        return self._machine.note(LinkEvent.DROPPED).is_resumable

    def _hear(self, frame: bytes, *rest: bytes) -> bool:
        self._heard_at, self._has_heard = time.monotonic(), True
        self._note_silence(False)
        if not (stamp := read_stamp(rest)):
            return False  # the hub has forgotten us
        if self._conversation.hear(stamp):
            self._listener.deliver(frame)
        elif not frame:
            self._write(self._conversation.heartbeat())
        return True

    def _write(self, parts: Parts) -> None:
        if self._socket:
            with contextlib.suppress(zmq.Again):  # it has just dropped, as the monitor will say
                self._socket.send_multipart(parts, zmq.DONTWAIT)
