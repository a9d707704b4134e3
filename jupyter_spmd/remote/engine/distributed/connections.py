"""A rank's connections to its peers: opening them only once all have come, and closing them."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ....protocol.ranks import Ranks
from ...messages.recovery import GroupCounters
from ..runtime.interrupts import InterruptGate
from . import sockets
from .interruptible_waits import meet
from .op_counters import GroupTrackers, group_key

_STORE_TIMEOUT = timedelta(seconds=60)


class Connections:
    """Owns the trackers and gloo's sockets. `abort` may come from any thread."""

    def __init__(self, gate: InterruptGate) -> None:
        self._gate = gate
        self._store_address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self.trackers = GroupTrackers(gate, self.meet)
        self.joining: GroupCounters | None = None
        self.is_meeting = False
        self.gloo_sockets: dict[sockets.Socket, Ranks] = {}  # with their groups' members, if known
        self._sockets_before: set[sockets.Socket] | None = None
        self._aborts: list[threading.Event] = []

    def connect_to_store(self) -> dist.TCPStore:
        return dist.TCPStore(*self._store_address, timeout=_STORE_TIMEOUT)

    @functools.cached_property
    def _meeting_store(self) -> dist.TCPStore:
        return self.connect_to_store()

    def forget_store(self) -> None:
        """Each task connects anew, since the store may have been started again."""
        vars(self).pop("_meeting_store", None)

    def meet(self, key: str, size: int) -> None:
        def give_up() -> bool:
            return self._gate.pending or self.trackers.unblocked.done()

        with self._gate.held():
            self.is_meeting = True
            try:
                meet(self._meeting_store, f"spmd/meet/{key}", size, give_up)
            finally:
                self.is_meeting = False

    @contextlib.contextmanager
    def joined(
        self, name: str, members: list[int], timeout: timedelta | None, callers: list[int]
    ) -> Iterator[None]:
        """Enter torch's C++, which no signal reaches, only once all are known to follow.

        The `callers` of a split are all ranks of the parent group. Only `members` get a group.
        """
        patience = timeout if isinstance(timeout, timedelta) else c10d.default_pg_timeout
        key = group_key(self.trackers.epoch, name, members or callers)
        with self._gate.held():
            self.joining = GroupCounters(
                key, "", frozenset(callers), timeout=patience.total_seconds()
            )
            try:
                self.meet(key, len(callers))
                # The others will have nothing to show that they came.
                self.joining = replace(self.joining, members=frozenset(members))
                with self.opening():
                    yield
            finally:
                self.joining = None

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Lets all new connections be cut until the block ends."""
        self._sockets_before = sockets.open_sockets()
        try:
            yield
        finally:
            self._sockets_before = None

    @property
    def is_opening(self) -> bool:
        return self._sockets_before is not None

    def note_gloo(self, before: set[sockets.Socket], members: Iterable[int]) -> None:
        """The sockets that have been opened since then are those of a new group."""
        self.gloo_sockets |= dict.fromkeys(sockets.open_sockets() - before, frozenset(members))

    def abort(self, scope: Ranks | None = None) -> bool:
        """End every wait on the groups, or those among `scope`. Returns if any was still open."""

        def is_meant(members: Collection[int]) -> bool:
            return scope is None or (bool(members) and scope.issuperset(members))

        if not self.trackers.unblocked.done():
            self.trackers.unblocked.set_result(None)
        fresh = [each for each in self.trackers if not each.is_closed and is_meant(each.members)]
        for tracker in fresh:
            tracker.is_closed = True
        self._aborts = [returned for returned in self._aborts if not returned.is_set()]
        for kind in {tracker.kind for tracker in fresh}:
            self._aborts += kind.abort([each.backend for each in fresh if each.kind is kind])
        before = self._sockets_before
        being_opened = set() if before is None else sockets.open_sockets() - before
        # These also reach groups that were destroyed, or that torch hides.
        known = [each for each, members in list(self.gloo_sockets.items()) if is_meant(members)]
        sockets.cut([*known, *being_opened])
        return bool(fresh)

    @property
    def is_aborting(self) -> bool:
        return not all(returned.is_set() for returned in self._aborts)

    def wait_for_aborts(self) -> None:
        """Here an interrupt is heard, unlike behind the lock that an abort holds in torch."""
        for returned in self._aborts:
            returned.wait()

    def rearm(self) -> None:
        self.trackers.unblocked = Future()
