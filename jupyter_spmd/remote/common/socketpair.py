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
from ...protocol.events import Finished, RankState

_LENGTH = struct.Struct("!I")


def _framed(message: Message, number: int, payload: bytes) -> bytes:
    frame = encode(message, number, payload)
    return _LENGTH.pack(len(frame)) + frame


DONE = Finished(RankState.DONE)  # how most tasks end
_FRAMED_DONE = _framed(DONE, 0, b"")


class Channel:
    """The blocking end, in fork servers and engines. Any thread may send; only one may receive."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.set_inheritable(False)
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def send(self, message: Message, number: int = 0, payload: bytes = b"") -> None:
        frame = _FRAMED_DONE if message is DONE else _framed(message, number, payload)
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


class AsyncChannel(asyncio.BufferedProtocol):
    """The agent's end. Its ranks mostly get and say the same, which is coded only once."""

    _transport: asyncio.Transport
    _inbox = memoryview(bytearray(2**16))  # one will do, as each read is dealt with at once
    _last_sent: tuple[Message | None, int, bytes] = (None, 0, b"")
    _last_heard: tuple[bytes, Frame] | None = None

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

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        buffer = self._buffer
        buffer += self._inbox[:nbytes]
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            data = bytes(buffer[_LENGTH.size : end])
            del buffer[:end]
            if not ((heard := AsyncChannel._last_heard) and heard[0] == data):
                heard = AsyncChannel._last_heard = data, decode(data)
            self._on_frame(heard[1])

    def send(self, message: Message, number: int = 0) -> None:
        if not ((sent := AsyncChannel._last_sent)[0] is message and sent[1] == number):
            sent = AsyncChannel._last_sent = message, number, _framed(message, number, b"")
        if not self._transport.is_closing():
            self._transport.write(sent[2])

    def close(self) -> None:
        self._transport.close()
