"""The steps of a pull or a push, and a push's bytes on their way to the nodes."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from .codec import Message
from .ranks import Ranks
from .work import Procedure

MAX_TRANSFER_BYTES = 16 * 2**30
PREDEFINED = frozenset({"rank", "local_rank", "world_size", "device"})
OFFSET = struct.Struct("!Q")


@dataclass(frozen=True)
class Identity:
    """For the listening end of a direct connection with TLS, in PEM."""

    certificate: str
    key: str = field(repr=False)
    is_local: bool  # whether loopback will do


@dataclass(frozen=True)
class Endpoint:
    """Where to connect directly. With no port, its one host is an abstract Unix socket."""

    hosts: tuple[str, ...]
    port: int
    token: str = field(repr=False)
    answer: str = field(repr=False)


@dataclass(frozen=True)
class Sharded:
    """A DTensor within a variable."""

    name: str
    mesh: Ranks
    layout: str  # equal on all ranks that hold parts of one tensor
    nbytes: int


@dataclass(frozen=True)
class Packed:
    size: int = 0  # of the payload that the rank now offers
    sharded: tuple[Sharded, ...] = ()  # if there are any, it offers none


@dataclass(frozen=True)
class Pack(Procedure[Packed]):
    """Pickle variables for a pull. If they hold DTensors and there are no keepers, list those."""

    names: tuple[str, ...]
    same_python: bool  # whether bytecode can travel to the notebook
    identity: Identity | None = None  # for the payload's endpoint
    keepers: Ranks = frozenset()  # all ranks gather the DTensors, and only these pack them
    only_lists: bool = False


@dataclass(frozen=True)
class CheckIdle(Procedure[None]):
    """Does nothing, and is refused if the ranks are busy. It comes before a long upload."""


@dataclass(frozen=True)
class Unpacked:
    own_globals: tuple[str, ...]  # the pushed functions will see the rank's values of these


@dataclass(frozen=True)
class Unpack(Procedure[Unpacked]):
    """Rebuild pushed values, but assign nothing, since another rank may fail."""

    names: tuple[str, ...]
    endpoint: Endpoint | None = None  # the notebook's, if the node holds no copy


@dataclass(frozen=True)
class Assign(Procedure[None]):
    is_interruptible = False
    names: tuple[str, ...]


class ReadPayload(Message):
    """Asks for what a rank has packed in that task. Answered by `PayloadOffered`."""

    rank: int
    task: int
    directly: bool = False


class PayloadOffered(Message):
    """It comes with the bytes, or else says where to read them."""

    rank: int
    endpoint: Endpoint | None = None


class OpenPush(Message):
    """Has the nodes of these ranks make room. A small push comes whole, as its payload."""

    ranks: Ranks
    total: int
    name: str  # a node keeps what it has of a push by that name
    identity: Identity | None = None  # for each node to open an endpoint with


class PushOpened(Message):
    """The reply to `OpenPush`. It also begins a direct connection, naming whom to forward to."""

    endpoints: tuple[Endpoint, ...] = ()  # in the order of the nodes
    stored: int = 0


class DropPush(Message):
    pass
