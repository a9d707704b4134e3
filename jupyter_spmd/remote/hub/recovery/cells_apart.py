"""Deciding for cells that run side by side, so that one's trouble leaves the others alone.

Pure functions. A cell's *scope* is its ranks and the groups that lie wholly among them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ....protocol.ranks import Ranks
from ...messages.recovery import ProbeResult, RankCounters
from . import detector, diagnosis
from .detector import Decision, Hold, ProbeInDetail, Situation, Unblock


def decide(situation: Situation, scopes: Iterable[Ranks]) -> Decision:
    """Unblock one cell if that is enough for it. Otherwise decide for all ranks together."""
    apart: set[int] = set()
    for scope in scopes:
        if part := within(situation, scope):
            apart |= scope
            if isinstance(decision := detector.decide(part), Unblock):
                return replace(decision, scope=scope)
            if isinstance(decision, ProbeInDetail):
                return decision
    others = {rank: count for rank, count in situation.interrupts.items() if rank not in apart}
    return detector.decide(replace(situation, interrupts=others))


def after_task(scope: Ranks) -> Callable[[Situation], Decision]:
    def decide(situation: Situation) -> Decision:
        if not (part := within(situation, scope)):
            return Hold("they are in the middle of something with other ranks", is_final=True)
        decision = detector.decide_after_task(part)
        return replace(decision, scope=scope) if isinstance(decision, Unblock) else decision

    return decide


def within(situation: Situation, scope: Ranks) -> Situation | None:
    """As if there were no other ranks. None if one of these is dead, or waits in a wider group."""
    if not scope <= situation.alive & situation.seen.keys():
        return None
    wider = {
        rank: replace(each, per_group=tuple(g for g in each.per_group if not g.members <= scope))
        for rank, each in diagnosis.counters_of(situation.seen).items()
    }
    if not scope.isdisjoint(diagnosis.waits(wider)):
        return None
    return replace(
        situation,
        seen={rank: _result_within(situation.seen[rank], scope) for rank in scope},
        alive=scope,
        gone=situation.gone & scope,
        still_for={rank: situation.still_for[rank] for rank in scope & situation.still_for.keys()},
        prompting=situation.prompting & scope,
        sending=situation.sending & scope,
        interrupts={r: situation.interrupts[r] for r in scope & situation.interrupts.keys()},
    )


def counters_within(
    all_counters: Mapping[int, RankCounters], scope: Ranks
) -> dict[int, RankCounters]:
    return {
        rank: _counters_within(all_counters[rank], scope) for rank in scope & all_counters.keys()
    }


def _counters_within(counters: RankCounters, scope: Ranks) -> RankCounters:
    groups = tuple(each for each in counters.per_group if each.members <= scope)
    channels = {each.channel for each in groups}
    histories = tuple(each for each in counters.histories if each.channel in channels)
    return replace(counters, per_group=groups, histories=histories)


def _result_within(seen: ProbeResult, scope: Ranks) -> ProbeResult:
    return replace(seen, counters=seen.counters and _counters_within(seen.counters, scope))
