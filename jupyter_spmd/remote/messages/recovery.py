"""What ranks tell the hub about their communication, and what the hub tells them to do."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...protocol.codec import Message
from ...protocol.events import TaskKind
from ...protocol.ranks import Ranks
from ...protocol.work import Work

Counts = tuple[tuple[int, int], ...]  # pairs of a peer and a number


@dataclass(frozen=True)
class GroupCounters:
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
    may_be_pending: bool = True  # unless the backend knows that its collectives have all finished
    is_queued: bool = False  # its calls return once they are queued on the GPU
    has_failed: bool = False  # the backend has met an error in the background

    @property
    def channel(self) -> str:
        """Names this backend of this group on all of its members."""
        return f"{self.group}/{self.backend}"


@dataclass(frozen=True)
class History:
    """Consecutive collectives of one channel, which have to be alike on all of its members."""

    channel: str
    first: int  # the number of the first
    calls: tuple[str, ...]  # such as `all_reduce of 8 Float`
    stepped_after: int = 0  # the number of the last one that an optimizer step has followed
    # If `calls` has only the latest: the first and last numbers on record, and a checksum of all.
    digest: tuple[int, ...] = ()


@dataclass(frozen=True)
class RankCounters:
    per_group: tuple[GroupCounters, ...] = ()
    joining: GroupCounters | None = None  # the group that it is making
    group_count: int = 0  # torch names the next group by this
    damaged: bool = False  # a connection was closed, by a release or by a timeout
    mid_step: bool = False  # a failure has left a model between forward and the end of backward
    steps_begun: int = 0  # by optimizers, in the latest cell
    steps_ended: int = 0
    stepped_after_abort: bool = False  # a step was queued behind an operation that was then aborted
    lost_untracked_work: bool = False  # to an abort, in a group of which the hub has no counters
    histories: tuple[History, ...] = ()  # only at a task's end and in detail
    gpu_busy: bool = False  # with work that a task has left behind
    gpu_error: str = ""  # after which this process can never use CUDA again
    aborting: bool = False  # an abort has begun and has not returned
    unhealable: str = ""  # what holds the groups' connections, out of our reach

    @property
    def has_queues(self) -> bool:
        return any(counts.is_queued for counts in self.per_group)


class Report(Message):
    """A rank's counters at the end of a task, if they have changed."""

    rank: int
    counters: RankCounters


class Probe(Message):
    in_detail: bool = False


class Arm(Probe):
    """Get ready for `CloseConnections`. It is answered as any probe is, which confirms it.

    An aborted collective can complete on a peer, with garbage. So no rank aborts until all know.
    """

    latest_task: int = 0
    affected: Ranks = frozenset()  # they have queued an operation that will give no result
    scope: Ranks | None = None


@dataclass(frozen=True)
class Operation:
    """One that has not finished."""

    channel: str
    number: int  # among the channel's collectives, or among such messages to or from that peer
    kind: str  # `all_reduce`, `send`
    peer: int | None = None  # None for a collective


class ProbeResult(Message):
    """One rank's answer to a probe."""

    rank: int
    counters: RankCounters | None = None  # None if the rank did not answer
    # Equal in two probe results if the rank did nothing in between. None if it is plainly at work.
    progress: int | None = None
    traffic: int = 0  # bytes on the connections that must not be cut in mid-transfer
    settle_time: float = 0.0  # how long `progress` has to stay the same to mean that it waits
    is_draining: bool = False  # its code has ended, and it waits for its GPU
    heard_interrupt: bool = False
    call: str = ""  # what its cell has called, such as `all_reduce`
    line: str = ""  # `cell 7, line 2`
    source: str = ""  # the code on that line
    in_collective: bool = False
    stack: tuple[str, ...] = ()  # only in detail, as are the rest
    # What its GPU has to finish next: one collective, or a batch of sends and receives.
    next_up: tuple[Operation, ...] = ()
    unfinished: tuple[Operation, ...] = ()  # the oldest of each channel, peer and direction
    steps: int | None = None  # that its cell has taken; only for `HoldAtStep`, as are the next
    can_step: bool = False  # it has an optimizer, or has marked a step
    is_stepping: bool = False


class ProbeResults(Message):
    ranks: tuple[ProbeResult, ...]


class CloseConnections(Message):
    """Close the connections of every group, which ends each wait on them."""

    latest_task: int  # so that groups that a later healing has made are spared
    scope: Ranks | None = None  # only on these ranks, and only the groups that lie among them


class HealPlan(Work):
    kind = TaskKind.HEAL
    rebuild: bool = False  # the groups
    reset: bool = False  # the models
    drop: tuple[str, ...] = ()  # groups that only some of their members have
    group_count: int = 0
    hopeless: str = ""  # why the groups are to be closed for good instead
    sync_buffers: tuple[str, ...] = ()  # of the DDP models with these identities, in this order
    scope: Ranks | None = None  # as for `CloseConnections`


@dataclass(frozen=True)
class Replica:
    """A rank's copy of a DDP model."""

    identity: str
    checksum: int
    names: tuple[str, ...]  # its own, then its optimizers' and schedulers', if all have one
    is_finite: bool = True
    shares_buffers_with: int = 0  # its group's size, if each forward pass broadcasts its buffers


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
