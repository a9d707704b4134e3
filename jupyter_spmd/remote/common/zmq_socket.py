"""A ZeroMQ socket on an asyncio loop, with callbacks.

zmq.asyncio makes a future for each message and takes a turn of the loop to deliver it, which costs
more than all else that a small one does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import zmq

from ...protocol import curve

_MESSAGES_AT_A_TIME = 32  # so that a full socket does not starve the rest of the loop


class ZmqSocket:
    """Owns the reading of one socket. Only the loop that made it may call it."""

    def __init__(self, socket: zmq.Socket[bytes], deliver: Callable[[list[bytes]], None]) -> None:
        self._socket, self._deliver = socket, deliver
        self._loop, self._fd = asyncio.get_running_loop(), socket.fileno()
        self._loop.add_reader(self._fd, self._read)
        self._is_reading = False
        self._next_read: asyncio.Handle | None = None
        self._read_soon()

    def close(self) -> None:
        """The socket stays open."""
        self._loop.remove_reader(self._fd)
        self._is_reading = True  # so that a send asks for no more
        if self._next_read:
            self._next_read.cancel()

    def send(self, parts: list[bytes]) -> bool:
        """False if there is no such peer."""
        try:
            self._socket.send_multipart(parts, zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        finally:
            if not self._is_reading:  # sending may swallow the signal of a message that has come
                self._read_soon()
        return True

    def _read_soon(self) -> None:
        self._next_read = self._next_read or self._loop.call_soon(self._read_again)

    def _read_again(self) -> None:
        self._next_read = None
        self._read()

    def _read(self) -> None:
        socket, is_drained = self._socket, False
        self._is_reading = True
        try:
            for _ in range(_MESSAGES_AT_A_TIME):
                if is_drained := not curve.is_readable(socket):
                    break
                self._deliver(socket.recv_multipart())
        finally:
            self._is_reading = False
            if not is_drained:
                self._read_soon()
