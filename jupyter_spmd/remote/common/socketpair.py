"""Messages over a socketpair, between the processes of one node."""

from __future__ import annotations

import asyncio
import select
import socket
import struct
import threading
from collections.abc import Callable
from typing import cast

from ...protocol.codec import Frame, Message, decode, encode

_LENGTH = struct.Struct("!I")


def _framed(message: Message, number: int, payload: bytes) -> bytes:
    frame = encode(message, number, payload)
    return _LENGTH.pack(len(frame)) + frame


class Channel:
    """The blocking end, in fork servers and engines. Any thread may send; only one may receive."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.set_inheritable(False)
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def send(self, message: Message, number: int = 0, payload: bytes = b"") -> None:
        frame = _framed(message, number, payload)
        with self._sending:
            self.socket.sendall(frame)

    def wait(self, timeout_ms: int | None = None) -> bool:
        """Whether a message has arrived. Unlike `receive`, this is safe to interrupt."""
        return bool(self._poll.poll(timeout_ms))

    def receive(self) -> Frame:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return decode(self._read(length))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self.socket.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionResetError:
                part = b""
            if not part:
                raise EOFError("the agent has gone")
            data += part
        return data


class AsyncChannel(asyncio.Protocol):
    """The agent's end. It owns the bytes of a frame that has not all come. On its loop."""

    _transport: asyncio.Transport

    def __init__(self, on_frame: Callable[[Frame], None]) -> None:
        self._on_frame = on_frame
        self._buffer = bytearray()

    async def open(self) -> socket.socket:
        """Returns the other end."""
        ours, theirs = socket.socketpair()
        await self.adopt(ours)
        return theirs

    async def adopt(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().create_connection(lambda: self, sock=connection)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            frame = decode(bytes(buffer[_LENGTH.size : end]))
            del buffer[:end]
            self._on_frame(frame)

    def send(self, message: Message, number: int = 0) -> None:
        if not self._transport.is_closing():
            self._transport.write(_framed(message, number, b""))

    def close(self) -> None:
        self._transport.close()
