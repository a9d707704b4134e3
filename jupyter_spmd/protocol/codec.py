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
from functools import cache, lru_cache, partial
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from .errors import SpmdError
from .ranks import format_ranks, read_ranks

OLDER_JOB = (
    "This job was started by an older jupyter_spmd, which has no {}. All else works on. "
    "To use it, %deallocate and %allocate again."
)

T = TypeVar("T")
_Reader = Callable[[Any], Any]

# Every member of a group names the same ranks, again and again.
_read_ranks, _format_ranks = lru_cache(64)(read_ranks), lru_cache(64)(format_ranks)


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # the nodes may have neither that nor Python 3.11
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Message:
    """Base of all that is sent or journalled. Each subclass is a frozen dataclass.

    The name of the class is its type on the wire.
    """

    types: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=kw_only)
        known, Message.types[cls.__name__] = Message.types.get(cls.__name__, cls), cls
        assert known.__module__ == cls.__module__, f"{known} and {cls} would have one name"


class Variant(Message):
    """Base of what a message's field can hold one kind of. It travels with its type."""


class UnknownType(SpmdError):
    """A later release has added this message."""

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(OLDER_JOB.format(fields["type"]))
        self.number: int = fields.get("number", 0)


class Frame(NamedTuple):
    message: Message
    number: int  # pairs a reply with its request; in the journal, the event's sequence number
    payload: bytes


def encode(message: Message, number: int = 0, payload: bytes = b"") -> bytes:
    header = {"type": type(message).__name__, "number": number, **vars(message)}
    return b"".join((to_json(header).encode(), b"\n", payload))


def decode(frame: bytes) -> Frame:
    line, _, payload = frame.partition(b"\n")
    header = _from_json(line.decode())[0]
    return Frame(_read_message(header), header["number"], payload)


def _read_message(fields: dict[str, Any]) -> Message:
    if not (cls := Message.types.get(fields["type"])):
        raise UnknownType(fields)
    return from_fields(cls, fields)


def _plain(value: object) -> object:
    if isinstance(value, frozenset):
        return _format_ranks(value)
    if isinstance(value, Variant):
        return {"type": type(value).__name__, **vars(value)}
    return value._value_ if isinstance(value, enum.Enum) else vars(value)


to_json = json.JSONEncoder(default=_plain, separators=(",", ":")).encode


_from_json = json.JSONDecoder().raw_decode


def from_fields(cls: type[T], fields: dict[str, Any]) -> T:
    plain, readers = _field_readers(cls)  # type: ignore[arg-type]
    values = {name: fields[name] for name in plain if name in fields}
    for name, read in readers:
        if name in fields:
            values[name] = read(fields[name])
    return cls(**values)


@cache
def _field_readers(cls: Any) -> tuple[list[str], list[tuple[str, _Reader]]]:
    """The fields that JSON gives as they are, and the others."""
    hints = get_type_hints(cls)
    readers = {field.name: _reader(hints[field.name]) for field in dataclasses.fields(cls)}
    plain = [name for name, read in readers.items() if not read]
    return plain, [(name, read) for name, read in readers.items() if read]


def _reader(hint: Any) -> _Reader | None:
    origin = get_origin(hint)
    if origin is frozenset:
        return _read_ranks
    if origin is tuple:
        each = _reader(get_args(hint)[0])
        return (lambda items: tuple(map(each, items))) if each else tuple
    if origin is types.UnionType:  # only `X | None` is used
        read = _reader(get_args(hint)[0])
        return (lambda value: None if value is None else read(value)) if read else None
    if isinstance(hint, enum.EnumMeta):
        return lru_cache(None)(hint)
    if hint in Variant.__subclasses__():
        return _read_message
    is_record = origin is None and dataclasses.is_dataclass(hint)
    return partial(from_fields, hint) if is_record else None
