"""Counting what a rank starts on each of its groups.

torch counts collectives itself, those of its C++ code included. Sends and receives are counted
here, by peer.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import backends
from .meeting import AnySourceWork
from .reports import Tally


def group_key(epoch: str, name: str, members: list[int]) -> str:
    # With a member, because ranks that each skip the others' new_group give theirs one name.
    return f"{epoch}/{name}/{min(members)}"


class Account:
    """One backend of one group."""

    def __init__(
        self, key: str, name: str, backend: Any, members: list[int], timeout: float
    ) -> None:
        self.key, self.name, self.backend, self.members = key, name, backend, members
        self.kind = backends.kind(name)
        self._member_set = frozenset(members)
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self.listening = 0
        self.not_collectives = 0  # in torch's sequence number
        self.held_at: int | None = None
        self.timeout = timeout

    @property
    def collectives(self) -> int:
        if self.held_at is not None:
            return self.held_at
        return self.kind.sequence_number(self.backend) - self.not_collectives

    def heard_from(self, peer: int) -> None:
        self.received[self.members[peer]] += 1
        self.listening -= 1

    def tally(self, destroyed: bool = False) -> Tally:
        sent, received = tuple(self.sent.items()), tuple(self.received.items())
        counts = (self.collectives, sent, received, self.listening)
        return Tally(self.key, self.name, self._member_set, *counts, destroyed, self.timeout)


class Accounts:
    def __init__(self) -> None:
        self.epoch = ""  # names the default group on all ranks; empty for one that is not kept
        self.freed: Future[None] = Future()
        self.destroyed: list[Tally] = []
        self.timeouts: dict[str, timedelta] = {}  # by the group's name
        self._by_group: dict[dist.ProcessGroup, dict[str, Account]] = {}

    def __iter__(self) -> Iterator[Account]:
        for group in list(c10d._world.pg_map):
            yield from self._of(group).values()

    def close_destroyed(self) -> None:
        """On the main thread, since dropping a group waits for its threads."""
        for group in [each for each in list(self._by_group) if each not in c10d._world.pg_map]:
            self.destroyed += (each.tally(True) for each in self._by_group.pop(group).values())

    def _of(self, group: dist.ProcessGroup) -> dict[str, Account]:
        if (known := self._by_group.get(group)) is not None:
            return known
        if not (members := list(c10d._world.pg_group_ranks.get(group, ()))):
            return {}
        key = group_key(self.epoch, group.group_name, members)
        found, timeout = backends.backends_of(group).items(), self.timeout_of(group).total_seconds()
        accounts = {name: Account(key, name, each, members, timeout) for name, each in found}
        return self._by_group.setdefault(group, accounts)

    def keys_by_name(self) -> dict[str, str]:
        groups = list(c10d._world.pg_map)
        return {g.group_name: account.key for g in groups for account in self._of(g).values()}

    def timeout_of(self, group: dist.ProcessGroup) -> timedelta:
        return self.timeouts.get(group.group_name, c10d.default_pg_timeout)

    def set_timeout(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.timeouts[group.group_name] = timeout
        for account in self._of(group).values():
            account.timeout = timeout.total_seconds()

    def _for_tensor(self, group: dist.ProcessGroup, tensors: Any) -> Account | None:
        accounts = self._of(group)
        on_gpu = tensors[0].device.type != "cpu"
        return (on_gpu and accounts.get("nccl")) or accounts.get("gloo")

    def install(self) -> None:
        methods: Any = dist.ProcessGroup
        methods.send = self._counting(methods.send, "dstRank", lambda account: account.sent)
        methods.recv = self._counting(methods.recv, "srcRank", lambda account: account.received)
        methods.recv_anysource = self._listening(methods.recv_anysource)
        methods.monitored_barrier = self._as_one_collective(methods.monitored_barrier)

    def _counting(
        self, method: Any, peer_keyword: str, counter: Callable[[Account], Counter[int]]
    ) -> Any:
        @functools.wraps(method)
        def wrapper(group: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
            work = method(group, tensors, *arguments, **options)
            if account := self._for_tensor(group, tensors):
                peer = arguments[0] if arguments else options[peer_keyword]
                counter(account)[account.members[peer]] += 1
                account.not_collectives += account.kind.counts_p2p
            return work

        return wrapper

    def _listening(self, method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(group: Any, tensors: Any, *arguments: Any) -> Any:
            work = method(group, tensors, *arguments)
            if not (account := self._for_tensor(group, tensors)):
                return work
            account.listening += 1
            account.not_collectives += account.kind.counts_p2p
            return AnySourceWork(work, self.freed, account.heard_from)

        return wrapper

    def _as_one_collective(self, method: Any) -> Any:
        """A monitored barrier is made of sends, more of them on rank 0 than on the others."""

        @functools.wraps(method)
        def wrapper(group: Any, *arguments: Any, **options: Any) -> Any:
            if not (account := self._of(group).get("gloo")):
                return method(group, *arguments, **options)
            account.held_at = expected = account.collectives + 1
            try:
                return method(group, *arguments, **options)
            finally:
                account.not_collectives = account.kind.sequence_number(account.backend) - expected
                account.held_at = None

        return wrapper
