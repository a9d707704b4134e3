"""Deciding what to do about ranks that wait. Pure functions, with no clock and no I/O.

Ranks are unblocked all at once, and only when nothing moves. Closing a gloo connection in the
middle of a transfer leaves its reader stuck for good, and aborting NCCL loses whatever has not
finished. So they wait while any rank does its own work, or any GPU runs a matched collective.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ....protocol.ranks import Ranks, name_ranks
from ...messages.recovery import RankCounters
from . import diagnosis, queues
from .diagnosis import Seen, Wait

# Reading torch's record of collectives takes a rank's time, so a slow step should not bring it on.
_COMPARE_QUEUES_AFTER_S = 1.0


@dataclass(frozen=True)
class Situation:
    """One probe of the ranks, and what the hub knows of them."""

    seen: Seen
    alive: Ranks
    gone: Ranks  # in no task, or dead
    still_for: Mapping[int, float]  # seconds, for the ranks that have done nothing since a probe
    prompting: Ranks = frozenset()
    in_detail: bool = False
    sending: Ranks = frozenset()  # their connections have carried bytes since the last probe
    unpaused_for: float = float("inf")  # since a debugger last held up any rank
    compared_at: float | None = None  # how long they had been still at the last detailed probe
    interrupts: Mapping[int, int] = field(default_factory=dict)  # of each rank's open task
    is_unblocked: bool = False  # and not healed since
    # For each rank of a background cell, that cell's ranks. It may wait for messages of others.
    in_background: Mapping[int, Ranks] = field(default_factory=dict)

    @property
    def traffic_is_still(self) -> bool:
        return not self.sending


@dataclass(frozen=True)
class Hold:
    """Leave the ranks as they are, and probe again."""

    why: str
    waiting: Ranks = frozenset()  # to be shown as such
    is_final: bool = False  # the ranks are left to a later healing


@dataclass(frozen=True)
class ProbeInDetail:
    """Probe in detail, and decide again."""


@dataclass(frozen=True)
class Unblock:
    why: str
    stuck: Mapping[int, Wait]  # to be explained to the user
    affected: Ranks = frozenset()  # their GPUs will go on without some operation's result
    misled: Ranks = frozenset()  # their optimizers may have used the result of a clash
    scope: Ranks | None = None  # only these ranks, and the groups among them


@dataclass(frozen=True)
class AtRest:
    """The task has ended, and has left nothing to unblock."""


Decision = Hold | ProbeInDetail | Unblock | AtRest


def decide(situation: Situation) -> Decision:
    """While some rank is in a task."""
    facts = _Facts(situation)
    busy = situation.alive - situation.gone
    running = (busy - situation.prompting) & facts.still
    draining = frozenset(rank for rank in running if situation.seen[rank].is_draining)
    stuck = diagnosis.stuck(facts.unmatched, situation.gone | situation.prompting, draining)
    may_close = situation.traffic_is_still and not situation.prompting
    decision: Decision = Hold("the ranks are at work", frozenset(stuck) & running)
    patient = facts.patient(stuck, draining)
    if stuck.keys() - patient and facts.all_still and stuck.keys() >= busy:
        decision = facts.unblock("they wait for ranks that will not come", stuck)
    elif (broken := facts.broken(running - patient)) and situation.traffic_is_still:
        decision = facts.unblock("a group has timed out or failed", broken, at_once=True)
    elif facts.ignore_interrupt(running) and situation.traffic_is_still:
        decision = facts.unblock("an interrupt cannot reach them", {})
    elif facts.clashing and facts.all_still and may_close:
        decision = facts.unblock("their collectives differ", facts.clashing)
    elif not situation.in_detail and facts.hides_something(running, may_close):
        decision = ProbeInDetail()
    return decision


def decide_after_task(situation: Situation) -> Decision:
    """Once every rank has left the task, which may have left operations behind."""
    facts = _Facts(situation)
    if not facts.all_still:
        return Hold("a thread is still communicating")
    if facts.has_queues and not situation.in_detail:
        return ProbeInDetail()
    all_counters = {rank: facts.all_counters.get(rank, RankCounters()) for rank in situation.alive}
    if broken := facts.broken(situation.alive):
        return facts.unblock("a group has timed out or failed", broken, at_once=True)
    if not diagnosis.in_step(all_counters):
        is_known = any(counters.damaged for counters in all_counters.values())
        left = {} if is_known else {rank: first for rank, (first, *_) in facts.unmatched.items()}
        return facts.unblock("the ranks are out of step", left | facts.clashing)
    if not (busy := [rank for rank, counters in all_counters.items() if counters.gpu_busy]):
        return AtRest()
    if facts.is_forced:
        return facts.unblock("the user will not wait for the GPU", {})
    return Hold(f"the GPU is still at work on {name_ranks(busy)}")


class _Facts:
    """What follows from a situation. Each is worked out only if a decision needs it."""

    def __init__(self, situation: Situation) -> None:
        self._situation, self._seen = situation, situation.seen
        self.all_counters = diagnosis.counters_of(situation.seen)
        self.has_queues = any(counters.has_queues for counters in self.all_counters.values())
        self.still = frozenset(
            rank
            for rank, seconds in situation.still_for.items()
            if rank in self._seen and seconds >= self._seen[rank].settle_time
        )
        self.all_still = self.still >= situation.alive

    @cached_property
    def _clashes(self) -> dict[str, diagnosis.Clash]:
        is_news = self._situation.in_detail and not self._situation.is_unblocked
        return diagnosis.clashes(self.all_counters) if is_news else {}

    @cached_property
    def clashing(self) -> dict[int, Wait]:
        return {rank: w for clash in self._clashes.values() for rank, w in clash.waits.items()}

    @cached_property
    def _queues(self) -> queues.Queues:
        is_news = self._situation.in_detail and not self._situation.is_unblocked
        return queues.analyse(self._seen if is_news else {}, self._clashes)

    @cached_property
    def unmatched(self) -> dict[int, list[Wait]]:
        """Each rank's waits, with the one that holds up its GPU first."""
        found = {} if self._situation.is_unblocked else diagnosis.waits(self.all_counters)
        return found | {r: [wait, *found.get(r, ())] for r, wait in self._queues.blocked.items()}

    def patient(self, stuck: Mapping[int, Wait], draining: Ranks) -> Ranks:
        """Those that would not be stuck, if an idle peer's next cell may yet match a message."""
        situation = self._situation
        idle = situation.gone & situation.alive

        def is_hopeless(rank: int, wait: Wait) -> bool:
            outside = idle - situation.in_background.get(rank, idle)
            return wait.operation not in ("send", "recv") or wait.peers.isdisjoint(outside)

        if not (stuck and situation.in_background):
            return frozenset()
        waits = {r: [w for w in each if is_hopeless(r, w)] for r, each in self.unmatched.items()}
        lost = situation.gone | situation.prompting
        # One that waits for its GPU at the cell's end has yet to finish what it has queued there.
        excused = {rank for rank, each in waits.items() if each != self.unmatched[rank]}
        return frozenset(stuck.keys() - diagnosis.stuck(waits, lost, draining - excused).keys())

    @property
    def is_forced(self) -> bool:
        """A CUDA graph's collectives are on no record, so there one interrupt is enough."""
        enough = 1 if any(counters.unhealable for counters in self.all_counters.values()) else 2
        return max(self._situation.interrupts.values(), default=0) >= enough

    def _waited(self, ranks: Ranks) -> dict[int, float]:
        situation = self._situation
        return {rank: min(situation.still_for[rank], situation.unpaused_for) for rank in ranks}

    def broken(self, still: Ranks) -> dict[int, Wait]:
        """Ranks whose wait has lasted too long, or has met an error."""
        if self._situation.is_unblocked:
            return {}
        # A peer that has gone causes such an error too, and is the better explanation.
        failed = diagnosis.failed(
            {rank: self._seen[rank] for rank in still - self.unmatched.keys()}
        )
        return diagnosis.overdue(self._seen, self.unmatched, self._waited(still)) | failed

    def ignore_interrupt(self, running: Ranks) -> bool:
        """Whether an interrupted rank waits where no signal reaches, or its GPU does."""
        interrupted = {rank for rank, count in self._situation.interrupts.items() if count}
        if any(
            not self._seen[rank].heard_interrupt and self._may_wait_for_peers(rank)
            for rank in running & interrupted
        ):
            return True
        # Those that have left the cell need their GPUs back, even if some rank never answers.
        silent = interrupted - self._situation.gone - self.all_counters.keys()
        left = self._situation.gone & self.unmatched.keys()
        return bool(silent) and any(self.all_counters[rank].gpu_busy for rank in left)

    def _may_wait_for_peers(self, rank: int) -> bool:
        """As opposed to a long kernel, which no abort would end."""
        counters, seen = self.all_counters.get(rank, RankCounters()), self._seen[rank]
        is_on_record = counters.has_queues and all(
            counts.is_queued for counts in counters.per_group
        )
        if not is_on_record or not self._situation.in_detail or counters.unhealable:
            return True
        return rank in self.unmatched or bool(seen.next_up) or seen.in_collective

    def hides_something(self, running: Ranks, may_close: bool) -> bool:
        """Whether the counts may be keeping a stuck rank, a clash or a timeout from us."""
        if self._situation.is_unblocked:
            return False
        for rank, seconds in self._waited(running).items() if self.has_queues else ():
            if any(
                seconds > each.timeout
                for each in self.all_counters.get(rank, RankCounters()).per_group
            ):
                return True
        if not (self.all_still and may_close):
            return False
        rested, compared = min(self._situation.still_for.values()), self._situation.compared_at
        if not self.has_queues:
            return compared is None
        # A slow GPU may come to a clash later in the same rest.
        return bool(self.unmatched) or rested >= max(_COMPARE_QUEUES_AFTER_S, 2 * (compared or 0))

    def unblock(self, why: str, stuck: Mapping[int, Wait], at_once: bool = False) -> Decision:
        """That is, once nothing would be lost by it that can still finish."""
        is_unnamed = any(not self._seen[rank].call for rank in stuck)
        if (self.has_queues or is_unnamed) and not self._situation.in_detail:
            return ProbeInDetail()
        if (moving := self._queues.moving) and not (at_once or self.is_forced):
            why = f"matched collectives are still running on {name_ranks(moving)}"
            return Hold(why, frozenset(stuck) - moving - self._situation.gone)
        return Unblock(why, stuck, self._affected(), self._misled())

    def _affected(self) -> Ranks:
        # Every count is ahead of a dead peer's, so there only the record says what is unfinished.
        counting = {rank for rank, counters in self.all_counters.items() if counters.per_group}
        ahead = {
            rank
            for rank, waits in self.unmatched.items()
            if any(wait.is_queued and not wait.peers.isdisjoint(counting) for wait in waits)
        }
        clashing = {rank for rank in self.clashing if self.all_counters[rank].has_queues}
        return self._queues.moving.union(self._queues.blocked, ahead, clashing)

    def _misled(self) -> Ranks:
        return frozenset(
            rank
            for rank in self.clashing
            for history in self.all_counters[rank].histories
            if (clash := self._clashes.get(history.channel))
            and history.stepped_after >= clash.number
        )
