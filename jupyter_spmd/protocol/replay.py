"""Numbering frames, so that a conversation outlasts its connections and no frame counts twice.

Each frame between a notebook and the hub has a stamp as its second part. Both ends keep what the
other has not confirmed, and send it again on a new connection. An empty frame says nothing more
than its stamp does.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

_LAYOUT = struct.Struct("!16sIQQ")

Parts = list[bytes]


class Stamp(NamedTuple):
    conversation: bytes
    connection: int  # counts them, so that a straggler from an old one is known for that
    sequence: int  # 0 for a heartbeat
    received: int


def read_stamp(parts: Sequence[bytes]) -> Stamp | None:
    """From the parts that follow a frame."""
    return Stamp(*_LAYOUT.unpack(parts[0])) if parts and len(parts[0]) == _LAYOUT.size else None


class Conversation:
    """One end of it. What it keeps is bounded, as senders wait for replies or credit."""

    def __init__(self, name: bytes) -> None:
        self.name, self.connection = name, 0
        self._sent = self._received = 0
        self._unconfirmed: deque[tuple[int, bytes]] = deque()

    def say(self, frame: bytes) -> Parts:
        self._sent += 1
        self._unconfirmed.append((self._sent, frame))
        return self._stamped(self._sent, frame)

    def heartbeat(self) -> Parts:
        return self._stamped(0, b"")

    def repeat(self, should_resend: Callable[[bytes], bool] = bool) -> list[Parts]:
        """What to send first on a new connection."""
        frames = [self._stamped(n, f if should_resend(f) else b"") for n, f in self._unconfirmed]
        return [*frames, self.heartbeat()]

    def hear(self, stamp: Stamp) -> bool:
        """Whether the frame with this stamp is news."""
        while self._unconfirmed and self._unconfirmed[0][0] <= stamp.received:
            self._unconfirmed.popleft()
        if is_next := stamp.sequence == self._received + 1:
            self._received += 1
        return is_next

    def _stamped(self, sequence: int, frame: bytes) -> Parts:
        return [frame, _LAYOUT.pack(self.name, self.connection, sequence, self._received)]
