"""What the rest of the package needs from a way of reaching a machine."""

from __future__ import annotations

import math
from typing import Protocol

from ..protocol.errors import SpmdError


class TransportError(SpmdError):
    """The machine could not be reached this time. A later try may work."""


class NeedsUser(SpmdError):
    """The login needs something typed or approved, and this thread has nobody to ask."""


class User(Protocol):
    """Whoever answers a login's questions."""

    def is_present(self) -> bool:
        """Whether the calling thread may ask. Our background threads may not."""

    def ask(self, prompt: str, secret: bool) -> str:
        """Raises `NeedsUser` if there is no way to ask."""

    def tell(self, text: str) -> None: ...


class ByteStream(Protocol):
    """It fails with OSError or EOFError. `close`, from any thread, ends a `recv` that waits."""

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class Route(tuple[str, int]):
    """An address. One that passes through this process knows when bytes last came back."""

    heard_at = -math.inf  # by `time.monotonic()`


class Transport(Protocol):
    name: str

    def log_in(self) -> None:
        """Does nothing if the login still answers. Only this asks the user anything."""

    def answers(self) -> bool:
        """Whether there is a login, and a round trip on it succeeds within a few seconds."""

    def open_shell(self) -> ByteStream:
        """A bash that reads commands from the stream and writes both of its outputs to it."""

    def route(self, host: str, port: int) -> Route:
        """An address on which one connection from this process reaches `host:port`."""

    def close(self) -> None:
        """End the login. `log_in` makes another."""
