"""Counting what a rank starts on each of its groups.

torch counts collectives itself, those of its C++ code included. Sends and receives are counted
here, by peer. An interrupt waits until both the call and its count are made.
"""

from __future__ import annotations

import contextlib
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...messages.recovery import GroupCounters, Operation
from ..patches import Torch
from ..runtime.interrupts import InterruptGate
from . import backends
from .backends import Backend
from .interruptible_waits import AnySourceWork
from .wrapping import around


def group_key(epoch: str, name: str, members: list[int]) -> str:
    # With the members, because ranks that each skip the others' new_group give theirs one name.
    return f"{epoch}/{name}/{zlib.crc32(array('q', sorted(members)))}"


@dataclass
class Message:
    """A send or receive on the GPU. torch's own record does not say when a batch has finished."""

    operation: Operation
    created_ns: int
    work: Any = None  # until the call, or its batch, has returned

    @property
    def is_finished(self) -> bool:
        try:
            return self.work is not None and bool(self.work.is_completed())
        except RuntimeError:  # CUDA has failed
            return False


class GroupTracker:
    """One backend of one group."""

    def __init__(
        self, key: str, name: str, kind: Backend, backend: Any, members: list[int], timeout: float
    ) -> None:
        self.key, self.group_name, self.kind = key, name, kind
        self.backend, self.members, self.timeout = backend, members, timeout
        self.channel = f"{key}/{kind.name}"
        self._member_set = frozenset(members)
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self.listening = 0
        self.not_collectives = 0  # in torch's sequence number
        self.held_at: int | None = None
        self.in_flight: list[Message] = []
        self.met: set[int] = set()  # the peers that have a communicator of their own by now
        self.is_closed = False

    @property
    def collectives(self) -> int:
        if self.held_at is not None:
            return self.held_at
        return self.kind.sequence_number(self.backend) - self.not_collectives

    def _counter(self, kind: str) -> Counter[int]:
        return self.sent if kind == "send" else self.received

    def count(self, kind: str, peer: int) -> Message:
        self._counter(kind)[peer] += 1
        operation = Operation(self.channel, self._counter(kind)[peer], kind, peer)
        return Message(operation, time.time_ns())

    def withdraw(self, message: Message) -> None:
        """It was never started, and its peer must not seem to have a match."""
        assert message.operation.peer is not None
        self._counter(message.operation.kind)[message.operation.peer] -= 1
        self.in_flight = [each for each in self.in_flight if each is not message]

    def heard_from(self, peer: int) -> None:
        self.received[self.members[peer]] += 1
        self.listening -= 1

    def forget_finished(self) -> None:
        """A message's work keeps its tensor alive."""
        if self.in_flight and not torch.cuda.is_current_stream_capturing():
            self.in_flight = [message for message in self.in_flight if not message.is_finished]

    def counts(self, destroyed: bool = False, may_be_pending: bool = True) -> GroupCounters:
        return GroupCounters(
            self.key,
            self.kind.name,
            self._member_set,
            self.collectives,
            tuple(self.sent.items()),
            tuple(self.received.items()),
            self.listening,
            destroyed=destroyed,
            timeout=self.timeout,
            may_be_pending=may_be_pending or self.held_at is not None,
            is_queued=self.kind.is_queued,
            has_failed=not (destroyed or self.is_closed) and self.kind.has_failed(self.backend),
        )


class GroupTrackers:
    """The trackers of all live groups. Any thread may read them."""

    def __init__(self, gate: InterruptGate, meet: Callable[[str, int], None]) -> None:
        self._gate, self._meet = gate, meet
        self.epoch = ""  # names the default group on all ranks; empty for one that is not kept
        self.unblocked: Future[None] = Future()
        self.destroyed: list[GroupCounters] = []
        self.timeouts: dict[str, timedelta] = {}  # by the group's name
        self.rebuilt_at: dict[str, int] = {}  # the same, in nanoseconds, if it was rebuilt alone
        self._batch: tuple[Any, Any] | None = None  # the group and device of one that is open
        self._by_group: dict[dist.ProcessGroup, dict[Backend, GroupTracker]] = {}

    def __iter__(self) -> Iterator[GroupTracker]:
        for group in list(c10d._world.pg_map):
            yield from self._of(group).values()

    @property
    def in_batch(self) -> bool:
        """NCCL's group call is open, and an exception would leave it so."""
        return self._batch is not None

    def close_batch(self) -> None:
        """After an exception. Or torch would put off all later calls until that batch's end."""
        c10d._world.pg_coalesce_state.clear()
        if self._batch:
            group, device = self._batch
            with contextlib.suppress(RuntimeError):  # the cell has its error already
                group._end_coalescing(device)

    def queued_counts(self) -> tuple[tuple[str, int, int, int], ...]:
        """It changes with each operation that is queued on the GPU."""
        return tuple(
            (each.channel, each.collectives, each.sent.total(), each.received.total())
            for each in self
            if each.kind.is_queued
        )

    def close_destroyed(self) -> None:
        """On the main thread, since dropping a group waits for its threads."""
        for group in [each for each in list(self._by_group) if each not in c10d._world.pg_map]:
            self.destroyed += (each.counts(True) for each in self._by_group.pop(group).values())

    def note_rebuilt(self, names: Iterable[str]) -> None:
        """Groups of these names have been destroyed, and what is on record of them is over."""
        self.close_destroyed()
        self.destroyed = []
        self.rebuilt_at |= dict.fromkeys(names, time.time_ns())

    def _of(self, group: dist.ProcessGroup) -> dict[Backend, GroupTracker]:
        if (known := self._by_group.get(group)) is not None:
            return known
        if not (members := list(c10d._world.pg_group_ranks.get(group, ()))):
            return {}
        name, timeout = group.group_name, self.timeout_of(group).total_seconds()
        trackers = {
            kind: GroupTracker(
                group_key(self.epoch, name, members), name, kind, each, members, timeout
            )
            for kind, each in backends.backends_of(group).items()
        }
        return self._by_group.setdefault(group, trackers)

    def timeout_of(self, group: dist.ProcessGroup) -> timedelta:
        return self.timeouts.get(group.group_name, c10d.default_pg_timeout)

    def set_timeout(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.timeouts[group.group_name] = timeout
        for tracker in self._of(group).values():
            tracker.timeout = timeout.total_seconds()

    def _serving(self, group: dist.ProcessGroup, on_gpu: bool) -> GroupTracker | None:
        known = [tracker for kind, tracker in self._of(group).items() if kind.healable]
        fitting = [tracker for tracker in known if on_gpu or not tracker.kind.is_queued]
        return max(fitting, key=lambda tracker: tracker.kind.is_queued, default=None)

    def install(self) -> None:
        Torch.SEND.wrap(around(partial(self._counting, "send")))
        Torch.RECV.wrap(around(partial(self._counting, "recv")))
        Torch.RECV_ANYSOURCE.wrap(around(self._listening))
        Torch.MONITORED_BARRIER.wrap(around(self._as_one_collective))
        Torch.START_BATCH.wrap(around(self._beginning_batch))
        Torch.END_BATCH.wrap(around(self._ending_batch))

    def _counting(
        self, kind: str, method: Any, group: Any, tensors: Any, *arguments: Any, **options: Any
    ) -> Any:
        tracker = self._serving(group, tensors[0].device.type != "cpu")
        at = arguments[0] if arguments else options["dstRank" if kind == "send" else "srcRank"]
        if not tracker or at not in range(len(tracker.members)):
            return method(group, tensors, *arguments, **options)
        with self._gate.held():
            # First, since NCCL waits in the call for a peer that is new to it.
            message = tracker.count(kind, tracker.members[at])
            try:
                if tracker.kind.is_queued:
                    self._prepare(group, tracker, message, at)
                work = method(group, tensors, *arguments, **options)
            except BaseException:
                tracker.withdraw(message)
                raise
            message.work = None if self.in_batch else work
            tracker.not_collectives += tracker.kind.counts_p2p
        return work

    def _prepare(self, group: Any, tracker: GroupTracker, message: Message, peer: int) -> None:
        tracker.forget_finished()
        tracker.in_flight.append(message)
        is_new = peer not in tracker.met and peer != group.rank() and not self.in_batch
        if is_new and self.epoch and tracker.kind.connects_pairs(group) and not tracker.is_closed:
            self._meet(f"{tracker.key}/pair/{sorted((peer, group.rank()))}", 2)
            tracker.met.add(peer)

    def _beginning_batch(self, method: Any, group: Any, device: Any) -> None:
        if (tracker := self._serving(group, True)) and tracker.kind.is_queued:
            self._batch = group, device
        method(group, device)

    def _ending_batch(self, method: Any, group: Any, device: Any) -> Any:
        tracker = self._serving(group, True)
        batch = [each for each in tracker.in_flight if each.work is None] if tracker else []
        for message in batch:
            message.created_ns = batch[0].created_ns
        with self._gate.held():
            try:
                work = method(group, device)
            except RuntimeError as error:
                if tracker:
                    tracker.kind.forget_batch(tracker.backend, error)
                    for message in batch:
                        tracker.withdraw(message)
                raise
            finally:
                self._batch = None
            for message in batch:
                message.work = work
        return work

    def _listening(self, method: Any, group: Any, tensors: Any, *arguments: Any) -> Any:
        with self._gate.held():
            work = method(group, tensors, *arguments)
            if not (tracker := self._serving(group, on_gpu=False)):
                return work
            tracker.listening += 1
            tracker.not_collectives += tracker.kind.counts_p2p
        return AnySourceWork(work, self.unblocked, tracker.heard_from)

    def _as_one_collective(self, method: Any, group: Any, *arguments: Any, **options: Any) -> Any:
        """A monitored barrier is made of sends, more of them on rank 0 than on the others."""
        if not (tracker := self._serving(group, on_gpu=False)):
            return method(group, *arguments, **options)
        tracker.held_at = expected = tracker.collectives + 1
        try:
            return method(group, *arguments, **options)
        finally:
            tracker.not_collectives = tracker.kind.sequence_number(tracker.backend) - expected
            tracker.held_at = None
