"""The steps of a pull or a push, and a push's bytes on their way to the nodes."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, field

from .codec import Message
from .ranks import Ranks

MAX_TRANSFER_BYTES = 16 * 2**30
PREDEFINED = frozenset({"rank", "local_rank", "world_size", "device"})
OFFSET = struct.Struct("!Q")


class Step(enum.Enum):
    CHECK = "check"  # does nothing, and is refused if the ranks are not free
    PACK = "pack"  # or only list the DTensors, if there are any
    SURVEY = "survey"  # list the DTensors
    GATHER = "gather"  # make them whole together, and then pack
    UNPACK = "unpack"  # but assign nothing, since another rank may fail
    ASSIGN = "assign"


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
class Transfer:
    step: Step
    keepers: Ranks = frozenset()  # of a gathering: the ranks whose values are wanted
    path: str = ""  # of the push, which the agent fills in
    endpoint: Endpoint | None = None  # of a push that is read from the notebook itself
    identity: Identity | None = None  # for a pull's endpoints


@dataclass(frozen=True)
class OpenPush(Message):
    """Has the nodes of these ranks make room, and with an identity open an endpoint each."""

    ranks: Ranks
    total: int
    name: str  # a node keeps what it has of a push by that name
    identity: Identity | None


@dataclass(frozen=True)
class PushOpened(Message):
    """It also begins a push's direct connection, with the endpoints to pass it on to."""

    endpoints: tuple[Endpoint, ...]  # none if any node has none
    stored: int


@dataclass(frozen=True)
class PushChunk(Message):
    """Its payload crosses to the hub once, and from there to each node of these ranks."""

    ranks: Ranks
    start: int
    total: int


@dataclass(frozen=True)
class PushStored(Message):
    start: int


@dataclass(frozen=True)
class DropPush(Message):
    pass
