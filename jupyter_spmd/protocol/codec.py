"""Frozen dataclasses to bytes and back.

A frame is one line of JSON, then any binary payload. JSON keeps the two ends independent of each
other's Python. Unknown fields are ignored, so a field with a default can be added freely.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import types
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from .ranks import format_ranks, read_ranks

T = TypeVar("T")

# Every member of a group names the same ranks, again and again.
_read_ranks, _format_ranks = lru_cache(64)(read_ranks), lru_cache(64)(format_ranks)


class Message:
    """Base of all that is sent or journalled. The name of the class is its type on the wire."""

    types: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        Message.types[cls.__name__] = cls


class Frame(NamedTuple):
    message: Message
    number: int  # pairs a reply with its request; in the journal, the event's sequence number
    payload: bytes


def encode(message: Message, number: int = 0, payload: bytes = b"") -> bytes:
    header = {"type": type(message).__name__, "number": number, **vars(message)}
    return b"".join((to_json(header).encode(), b"\n", payload))


def decode(frame: bytes) -> Frame:
    line, _, payload = frame.partition(b"\n")
    header = json.loads(line)
    return Frame(from_fields(Message.types[header["type"]], header), header["number"], payload)


def _plain(value: object) -> object:
    if isinstance(value, frozenset):
        return _format_ranks(value)
    return value.value if isinstance(value, enum.Enum) else vars(value)


to_json = json.JSONEncoder(default=_plain, separators=(",", ":")).encode


def from_fields(cls: type[T], fields: dict[str, Any]) -> T:
    readers = _field_readers(cls)  # type: ignore[arg-type]
    return cls(**{name: read(fields[name]) for name, read in readers.items() if name in fields})


@cache
def _field_readers(cls: Any) -> dict[str, Callable[[Any], Any]]:
    hints = get_type_hints(cls)
    return {field.name: _reader(hints[field.name]) for field in dataclasses.fields(cls)}


def _reader(hint: Any) -> Callable[[Any], Any]:
    origin = get_origin(hint)
    if origin is frozenset:
        return _read_ranks
    if origin is tuple:
        read = _reader(get_args(hint)[0])
        return lambda items: tuple(map(read, items))
    if origin is types.UnionType:  # only `X | None` is used
        read = _reader(get_args(hint)[0])
        return lambda value: None if value is None else read(value)
    if isinstance(hint, enum.EnumMeta):
        return hint
    if origin is None and dataclasses.is_dataclass(hint):
        return lambda fields: from_fields(hint, fields)  # type: ignore[arg-type]
    return lambda value: value
