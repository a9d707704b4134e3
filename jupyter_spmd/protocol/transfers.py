"""The steps of a pull or a push, and a push's bytes on their way to the nodes."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from .codec import Message
from .ranks import Ranks

MAX_TRANSFER_BYTES = 16 * 2**30
PREDEFINED = frozenset({"rank", "local_rank", "world_size", "device"})


class Step(enum.Enum):
    CHECK = "check"  # does nothing, and is refused if the ranks are not free
    PACK = "pack"  # or only list the DTensors, if there are any
    SURVEY = "survey"  # list the DTensors
    GATHER = "gather"  # make them whole together, and then pack
    UNPACK = "unpack"  # but assign nothing, since another rank may fail
    ASSIGN = "assign"


@dataclass(frozen=True)
class Transfer:
    step: Step
    keepers: Ranks = frozenset()  # of a gathering: the ranks whose values are wanted
    path: str = ""  # of the push, which the agent fills in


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
