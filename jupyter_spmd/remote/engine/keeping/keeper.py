"""When a rank takes a snapshot, and the calls that measure, drop and load its state."""

from __future__ import annotations

import builtins
import contextlib
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ....protocol.errors import SpmdError
from ....protocol.ranks import Ranks
from ....protocol.snapshots import (
    DropState,
    LoadSnapshot,
    MeasureState,
    SnapshotLoaded,
    StateDropped,
    TakeSnapshot,
)
from ...messages.snapshots import Grant, Taken
from ..calls import Procedures
from ..recovery.interface import NoRecovery
from ..runtime.interrupts import InterruptGate
from ..runtime.moments import Moments

if TYPE_CHECKING:
    from .state import RankState

BROADCAST = "spmd_broadcast"  # the built-in that makes replicas equal again
_GRANT_PATIENCE_S = 10  # for the slowest rank to take the snapshot before


@dataclass
class Keeper:
    """Owns the hub's latest grant. The side thread calls `note`, and the main thread all else."""

    _rank: int
    _gate: InterruptGate
    _moments: Moments
    _recovery: Callable[[], NoRecovery]
    _task: Callable[[], int]  # that of a visit, if one is running
    _report: Callable[[Taken], None]
    _forget_results: Callable[[], None]
    _outlast_sigterm: Callable[[bool], None]

    def __post_init__(self) -> None:
        self._grant = Grant()
        self._granted = queue.SimpleQueue[None]()  # which no signal leaves locked
        self._used = self._given_up_on = 0
        self._cell_ranks: Ranks = frozenset()

    def install(self, procedures: Procedures) -> None:
        procedures.register(MeasureState, lambda call: self._state.measure(call))
        procedures.register(TakeSnapshot, self._take_now)
        procedures.register(DropState, self._drop)
        procedures.register(LoadSnapshot, self._load)
        vars(builtins)[BROADCAST] = _broadcast

    @cached_property
    def _state(self) -> RankState:
        if not find_spec("torch"):
            raise SpmdError("snapshots need torch, and this Python has none")
        from .state import RankState

        return RankState(self._rank, self._recovery)

    @property
    def is_on(self) -> bool:
        return bool(self._grant.names)

    def note(self, grant: Grant) -> None:
        if bool(grant.names) != self.is_on:
            self._outlast_sigterm(bool(grant.names))
        self._moments.keep_every, self._grant = grant.steps, grant
        if self._granted.empty():
            self._granted.put(None)
        if not grant.names and "_state" in vars(self):
            self._state.unmap()

    def begin_task(self, ranks: Ranks) -> None:
        self._cell_ranks = ranks

    def at_moment(self, count: int) -> None:
        """Nothing that goes wrong here reaches the loop."""
        keepers, position = self._grant.ranks, (self._task(), count)
        if not (self.is_on and self._rank in keepers and keepers <= self._cell_ranks):
            return
        if self._recovery().is_unblocked or self._recovery().broken:
            return
        if self._given_up_on > self._grant.number:  # one wait for a peer is enough
            return
        grant = self._wait_for(self._used + 1)
        if grant and grant.names and position > grant.after:
            self._take(grant, position)

    def _wait_for(self, number: int) -> Grant | None:
        deadline = time.monotonic() + _GRANT_PATIENCE_S
        with contextlib.suppress(queue.Empty):
            while self._grant.number < number:
                self._granted.get(timeout=max(0, deadline - time.monotonic()))
            return self._grant
        self._given_up_on = number
        return None

    def _needing(self, number: int) -> Grant:
        if not (grant := self._wait_for(number)):
            raise SpmdError("another rank has yet to take the last snapshot. Try again")
        return grant

    def _take_now(self, call: TakeSnapshot) -> None:
        if call.only_waits:
            self._needing(call.grant)
        elif problem := self._take(self._needing(max(call.grant, self._used + 1)), ()):
            raise SpmdError(problem)

    def _take(self, grant: Grant, position: tuple[int, ...]) -> str:
        began, size, problem = time.monotonic(), 0, ""
        try:
            # A copy from the GPU could not be released, and after an abort it would be garbage.
            self._recovery().wait_for_stream()
            with self._gate.held():
                size = self._state.write(grant)
        except Exception as error:  # noqa: BLE001 - reported; the user's state_dict may raise any
            problem = str(error) if isinstance(error, SpmdError) else repr(error)
        seconds = self._moments.pace + time.monotonic() - began
        place = self._rank, grant.number, self._task(), position, self._moments.number
        with self._gate.held():
            self._used = grant.number
            self._report(Taken(*place, size, seconds, problem))
        return problem

    def _drop(self, call: DropState) -> StateDropped:
        self._forget_results()
        holders, has_moved = self._state.drop(call)
        return StateDropped(self._moments.number, holders, has_moved)

    def _load(self, call: LoadSnapshot) -> SnapshotLoaded:
        per_rank, optimizers = self._state.load(call, self._needing(call.grant).newest_path)
        self._moments.number_from(call.step, optimizers)
        return SnapshotLoaded(per_rank)


def _broadcast(*objects: Any, src: int, group: Any = None) -> None:
    """Give modules, optimizers, schedulers and tensors the state that they have on rank `src`.

    All ranks of the group call it. By default, that is the group of a DDP model among them.
    """
    from ...snapshots.broadcast import broadcast

    broadcast(objects, src, group)
