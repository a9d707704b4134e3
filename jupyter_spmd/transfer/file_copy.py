"""What is said through a stream to copy files, the same in both directions.

The sender lists its entries, the receiver answers with those it wants, and their contents follow.
"""

from __future__ import annotations

import enum
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ..protocol.codec import Message, decode, encode
from ..protocol.errors import SpmdError
from .streams import CHUNK_BYTES, Stream

_LENGTH = struct.Struct("!I")

Expected = TypeVar("Expected", bound=Message)


class EntryKind(enum.Enum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


@dataclass(frozen=True)
class Entry:
    path: str  # relative, with slashes
    kind: EntryKind = EntryKind.FILE
    size: int = 0
    mode: int | None = None  # Windows has none
    version: str = ""  # in a sync, a file's digest or a link's target; in a fetch, its stamp
    yields: bool = False  # to whatever the receiver has under that name


class FileListing(Message):
    entries: tuple[Entry, ...]
    source: str = ""  # what a fetch's path came to
    is_pattern: bool = False
    left_out: tuple[str, ...] = ()


class FilesWanted(Message):
    indexes: tuple[int, ...]
    kept: tuple[str, ...] = ()  # those that differ, and yielded


class FileFollows(Message):
    size: int = 0
    problem: str = ""  # why it does not


class SyncStep(Message):
    """Markers are placed, markers are to be looked for, or all is done."""

    replaced: tuple[str, ...] = ()  # at the end, files that the notebook had not sent
    kept_in: str = ""


class SyncTarget(Message):
    path: str
    is_home: bool
    writer: int  # the first node that has the same folder
    within_source: str | None  # where it lies in the notebook's folder, if it does
    source_path: str | None  # that of the notebook's very folder, if this node sees it


class SyncChanges(Message):
    """To a node whose folder another has written to."""

    paths: tuple[str, ...]


class Conversation:
    """Messages and files' contents through a stream. Small ones travel together."""

    def __init__(self, stream: Stream, on_bytes: Callable[[int], None] = lambda _: None) -> None:
        self._stream, self._on_bytes = stream, on_bytes
        self._outgoing = bytearray()
        self._incoming = memoryview(b"")

    def say(self, message: Message) -> None:
        self._add_message(message)
        self.flush()

    def hear(self, expected: type[Expected]) -> Expected:
        message = self.hear_any()
        if not isinstance(message, expected):
            raise SpmdError(f"The other end sent {type(message).__name__} out of turn. Try again.")
        return message

    def hear_any(self) -> Message:
        (length,) = _LENGTH.unpack(b"".join(self._take(_LENGTH.size)))
        return decode(b"".join(self._take(length))).message

    def add_file(self, path: str | os.PathLike[str]) -> str:
        """As much as it has now, though it may be growing. Returns why it cannot be opened."""
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115 - only this may fail quietly
        except OSError as error:
            self._add_message(FileFollows(problem=why(error)))
            return why(error)
        with file:
            left = os.fstat(file.fileno()).st_size
            self._add_message(FileFollows(left))
            while left:
                if not (data := file.read(min(left, CHUNK_BYTES))):
                    raise SpmdError(f"{path} shrank while it was being copied. Try again.")
                left -= len(data)
                self._add(data)
                self._on_bytes(len(data))
        return ""

    def contents(self, follows: FileFollows) -> Iterator[memoryview]:
        for data in self._take(follows.size):
            yield data
            self._on_bytes(len(data))

    def flush(self) -> None:
        self._stream.write(bytes(self._outgoing))
        self._outgoing.clear()

    def _add_message(self, message: Message) -> None:
        frame = encode(message)
        self._add(_LENGTH.pack(len(frame)) + frame)

    def _add(self, data: bytes) -> None:
        self._outgoing += data
        if whole := len(self._outgoing) // CHUNK_BYTES * CHUNK_BYTES:
            self._stream.write(bytes(self._outgoing[:whole]))
            del self._outgoing[:whole]

    def _take(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            self._incoming = self._incoming or memoryview(self._stream.read())
            data, self._incoming = self._incoming[:size], self._incoming[size:]
            size -= len(data)
            yield data


def why(error: OSError) -> str:
    return error.strerror or str(error)
