"""What the rest of the package needs from a way of reaching a machine."""

from __future__ import annotations

from typing import Protocol

from ..protocol.errors import SpmdError


class TransportError(SpmdError):
    """The machine could not be reached this time. A later try may work."""


class ByteStream(Protocol):
    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class Transport(Protocol):
    name: str

    def log_in(self) -> None:
        """Does nothing if the login is still alive."""

    def open_shell(self) -> ByteStream:
        """A bash that reads commands from the stream and writes both of its outputs to it."""

    def route(self, host: str, port: int) -> tuple[str, int]:
        """An address on which one connection from this process reaches `host:port`."""

    def close(self) -> None:
        """End the login. Later calls log in again."""
