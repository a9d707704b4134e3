"""What ranks tell the hub about their communication, and what the hub tells them to do."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...protocol.codec import Message
from ...protocol.ranks import Ranks

Counts = tuple[tuple[int, int], ...]  # pairs of a peer and a number


@dataclass(frozen=True)
class Tally:
    """The operations that one rank has started on one backend of one group."""

    group: str  # the same on all of its members
    backend: str
    members: Ranks
    collectives: int = 0
    sent: Counts = ()
    received: Counts = ()
    listening: int = 0  # receives from any source that have not finished
    destroyed: bool = False  # during the latest task
    timeout: float = math.inf  # the one that the user asked for, in seconds


@dataclass(frozen=True)
class Ledger:
    tallies: tuple[Tally, ...] = ()
    joining: Tally | None = None  # the group that it is making
    group_count: int = 0  # torch names the next group by this
    gloo_pending: bool = False  # some gloo collective may not have finished
    damaged: bool = False  # a connection was closed, by a release or by a timeout
    mid_step: bool = False  # a failure has left a model between forward and the end of backward
    steps_begun: int = 0  # by optimizers, in the latest cell
    steps_ended: int = 0


@dataclass(frozen=True)
class Report(Message):
    """A rank's ledger at the end of a task, if it has changed."""

    rank: int
    ledger: Ledger


@dataclass(frozen=True)
class Probe(Message):
    in_detail: bool = False


@dataclass(frozen=True)
class Collective:
    """One that has not finished, as torch's Flight Recorder has it."""

    group: str
    number: int
    kind: str


@dataclass(frozen=True)
class Sighting(Message):
    """One look at a rank."""

    rank: int
    ledger: Ledger | None = None  # None if the rank did not answer
    # Equal in two sightings if the rank did nothing in between. None if it is plainly at work.
    progress: int | None = None
    traffic: int = 0  # bytes on gloo's connections
    heard_interrupt: bool = False
    call: str = ""  # what its cell has called, such as `all_reduce`
    line: str = ""  # `cell 7, line 2`
    source: str = ""  # the code on that line
    in_collective: bool = False
    stack: tuple[str, ...] = ()  # only in detail, as is the next
    unfinished: tuple[Collective, ...] = ()


@dataclass(frozen=True)
class Sightings(Message):
    ranks: tuple[Sighting, ...]


@dataclass(frozen=True)
class Free(Message):
    """Close the connections of every group, which ends each wait on them."""

    latest_task: int  # so that groups that a later healing has made are spared


@dataclass(frozen=True)
class HealPlan:
    rebuild: bool = False  # the groups
    reset: bool = False  # the models
    drop: tuple[str, ...] = ()  # groups that only some of their members have
    group_count: int = 0
    hopeless: str = ""  # why the groups are to be closed for good instead


@dataclass(frozen=True)
class Replica:
    """A rank's copy of a DDP model."""

    identity: str
    checksum: int
    names: tuple[str, ...]  # its own, then its optimizers' and schedulers', if all have one


@dataclass(frozen=True)
class Inspection(Message):
    """What a rank found in its models after a failure."""

    rank: int
    replicas: tuple[Replica, ...] = ()
    sharded: bool = False
    has_gradients: bool = False  # from a step that has not ended
    epochs: tuple[int, ...] = ()  # how far each scheduler has come
    optimizer: str = ""  # its name, if there is just one
    scheduler: str = ""
    lost_own_group: bool = False  # one that is not kept track of
