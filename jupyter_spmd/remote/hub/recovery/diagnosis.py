"""Who waits for whom, worked out from the ranks' counters. Pure functions.

Stuck means an operation that a peer has not matched and never will. Time plays no part, so a slow
rank is never taken for a failed one.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ....output.wording import duration
from ....protocol.ranks import Ranks, name_ranks
from ...messages.recovery import GroupCounters, ProbeResult, RankCounters

CountersByRank = Mapping[int, RankCounters]  # of the living ranks
Seen = Mapping[int, ProbeResult]


@dataclass(frozen=True)
class Wait:
    """An operation that cannot finish until `peers` do their part."""

    operation: str  # "collective", "send", "recv" or "join"
    peers: Ranks
    any_will_do: bool = False
    timeout: float = math.inf
    timed_out: bool = False
    clash: tuple[str, str] | None = None  # its collective, and theirs
    is_queued: bool = False  # it is the GPU that waits, and the rank's code may be further on
    behind: int | None = None  # the rank that has matched it, but waits for `peers` itself
    has_failed: bool = False  # the backend has reported an error
    is_crossed: bool = False  # `peers` are waiting to make another group


def counters_of(seen: Seen) -> dict[int, RankCounters]:
    return {rank: result.counters for rank, result in seen.items() if result.counters}


class _Channel:
    """All members' counters of one backend of one group."""

    def __init__(self) -> None:
        self.by_rank: dict[int, GroupCounters] = {}
        self._behind: dict[int, Ranks] = {}

    def behind(self, counts: GroupCounters) -> Ranks:
        """Worked out once for each count, since most ranks share theirs."""
        if counts.collectives not in self._behind:
            self._behind[counts.collectives] = frozenset(
                rank
                for rank in counts.members
                if rank not in self.by_rank or self.by_rank[rank].collectives < counts.collectives
            )
        return self._behind[counts.collectives] if counts.collectives else frozenset()

    def unread(self, sender: int, receiver: int) -> int:
        """Sends beyond the receives that name the sender; negative if there are more of those."""
        source, sink = self.by_rank.get(sender), self.by_rank.get(receiver)
        sent = dict(source.sent).get(receiver, 0) if source else 0
        return sent - (dict(sink.received).get(sender, 0) if sink else 0)

    def listening(self, rank: int) -> int:
        return self.by_rank[rank].listening if rank in self.by_rank else 0


def _by_channel(all_counters: CountersByRank) -> dict[tuple[str, str], _Channel]:
    channels: dict[tuple[str, str], _Channel] = defaultdict(_Channel)
    for rank, counters in all_counters.items():
        for counts in counters.per_group:
            channels[counts.group, counts.backend].by_rank[rank] = counts
    return channels


def _distinct(all_counters: CountersByRank) -> list[tuple[RankCounters, int]]:
    """With the number of ranks that have each. Those of a node that agree share one object."""
    objects = dict(zip(map(id, all_counters.values()), all_counters.values(), strict=True))
    return [
        (objects[each], count) for each, count in Counter(map(id, all_counters.values())).items()
    ]


def _plainly_matched(distinct: list[tuple[RankCounters, int]]) -> bool:
    """The usual case: only collectives, and as many on every member of each group."""
    level: Counter[tuple[str, str, int, int]] = Counter()
    for counters, count in distinct:
        if counters.joining:
            return False
        for counts in counters.per_group:
            if counts.sent or counts.received or counts.listening or counts.destroyed:
                return False
            level[counts.group, counts.backend, counts.collectives, len(counts.members)] += count
    is_one_level = len({key[:2] for key in level}) == len(level)
    return is_one_level and all(count == members for (*_, members), count in level.items())


def waits(all_counters: CountersByRank) -> dict[int, list[Wait]]:
    if _plainly_matched(_distinct(all_counters)):
        return {}
    found: dict[int, list[Wait]] = defaultdict(list)
    for channel in _by_channel(all_counters).values():
        for rank, counts in channel.by_rank.items():
            if not counts.destroyed:
                found[rank] += (
                    replace(wait, timeout=counts.timeout, is_queued=counts.is_queued)
                    for wait in _unmatched(rank, channel)
                )
    arrived: dict[str, set[int]] = defaultdict(set)
    for rank, counters in all_counters.items():
        for counts in filter(None, (*counters.per_group, counters.joining)):
            arrived[counts.group].add(rank)
    for rank, counters in all_counters.items():
        if (group := counters.joining) and (absent := group.members - arrived[group.group]):
            found[rank].append(Wait("join", absent, timeout=group.timeout))
    return {rank: unmatched for rank, unmatched in found.items() if unmatched}


def _unmatched(rank: int, channel: _Channel) -> Iterator[Wait]:
    counts = channel.by_rank[rank]
    # gloo's count also rises with sends that bypass the group, so ask that something is pending.
    if (behind := channel.behind(counts)) and counts.may_be_pending:
        yield Wait("collective", behind)
    for peer, _ in counts.sent:
        if channel.unread(rank, peer) > channel.listening(peer):
            yield Wait("send", frozenset({peer}))
    for peer, _ in counts.received:
        if channel.unread(peer, rank) < 0:
            yield Wait("recv", frozenset({peer}))
    if counts.listening:
        others = counts.members - {rank}
        if counts.listening > sum(max(0, channel.unread(peer, rank)) for peer in others):
            yield Wait("recv", others, any_will_do=True)


def stuck(
    unmatched: Mapping[int, list[Wait]], gone: Ranks, draining: Ranks = frozenset()
) -> dict[int, Wait]:
    """Ranks that wait for those that are `gone` from the cell, or for others that do.

    Those that are `draining` will start nothing more either, but may be waiting themselves.
    """
    found = _crossed(unmatched)
    lost = {*gone, *draining, *found}
    while wave := {
        rank: wait
        for rank in unmatched.keys() - gone - found.keys()
        for wait in reversed(unmatched[rank])
        if (wait.peers <= lost if wait.any_will_do else not wait.peers.isdisjoint(lost))
    }:
        found |= wave
        lost |= wave.keys()
    return found


def _crossed(unmatched: Mapping[int, list[Wait]]) -> dict[int, Wait]:
    """Ranks that wait for one another to make different groups."""
    joins = {rank: w for rank, waits in unmatched.items() for w in waits if w.operation == "join"}
    while free := [rank for rank, wait in joins.items() if wait.peers.isdisjoint(joins)]:
        for rank in free:
            del joins[rank]
    return {rank: replace(wait, is_crossed=True) for rank, wait in joins.items()}


def overdue(
    seen: Seen, unmatched: Mapping[int, list[Wait]], waited: Mapping[int, float]
) -> dict[int, Wait]:
    """Ranks that have `waited` for more seconds than their group's timeout."""
    found = {}
    for rank, seconds in waited.items():
        pending = unmatched.get(rank) or _matched_waits(seen[rank])
        for wait in pending:
            if seconds > wait.timeout:
                found[rank] = replace(wait, timed_out=True)
    return found


def _matched_waits(seen: ProbeResult) -> list[Wait]:
    """The counts agree, as when ranks call different collectives or the network has failed."""
    timeouts = (
        {each.channel: each.timeout for each in seen.counters.per_group} if seen.counters else {}
    )
    known = [timeouts[each.channel] for each in seen.next_up if each.channel in timeouts]
    if not (known or (seen.in_collective and timeouts)):
        return []
    longest = max(known or timeouts.values())
    return [Wait("collective", frozenset(), timeout=longest, is_queued=bool(known))]


def failed(seen: Seen) -> dict[int, Wait]:
    """Ranks whose backend has met an error, so that what they have queued there will not end."""
    return {
        rank: Wait("collective", frozenset(), is_queued=True, has_failed=True)
        for rank, counters in counters_of(seen).items()
        if any(counts.has_failed for counts in counters.per_group)
    }


@dataclass(frozen=True)
class Clash:
    """The first collective of a channel that was not the same on all ranks."""

    number: int
    waits: dict[int, Wait]


def clashes(all_counters: CountersByRank) -> dict[str, Clash]:
    """By channel. No wait will mend one, and NCCL may even finish it, with nonsense."""
    holders: dict[str, dict[tuple[int, tuple[str, ...]], set[int]]] = defaultdict(dict)
    for rank, counters in all_counters.items():
        for each in counters.histories:
            holders[each.channel].setdefault((each.first, each.calls), set()).add(rank)
    found = {}
    for channel, versions in holders.items():
        callers: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for (first, calls), ranks in versions.items() if len(versions) > 1 else ():
            for number, call in enumerate(calls, first):
                if call:
                    callers[number][call] |= ranks
        if differing := [number for number, calls in callers.items() if len(calls) > 1]:
            found[channel] = Clash(min(differing), _clashing(callers[min(differing)]))
    return found


def _clashing(callers: Mapping[str, set[int]]) -> dict[int, Wait]:
    found: dict[int, Wait] = {}
    for mine, ranks in callers.items():
        theirs = max(sorted(callers.keys() - {mine}), key=lambda call: len(callers[call]))
        kinds = mine.split()[0], theirs.split()[0]
        clash = (mine, theirs) if kinds[0] == kinds[1] else kinds
        found |= dict.fromkeys(ranks, Wait("collective", frozenset(callers[theirs]), clash=clash))
    return found


def partial_groups(all_counters: CountersByRank) -> tuple[str, ...]:
    """Groups that some members have and others lack, having never made or already destroyed it."""
    return tuple(
        {
            group: None
            for (group, _), channel in _by_channel(all_counters).items()
            if (holders := [each for each in channel.by_rank.values() if not each.destroyed])
            and len(holders) < len(holders[0].members)
        }
    )


def in_step(all_counters: CountersByRank) -> bool:
    """Whether idle ranks can go on with their groups as they are."""
    distinct = _distinct(all_counters)
    names_agree = len({counters.group_count for counters, _ in distinct}) <= 1
    if not names_agree or any(counters.damaged for counters, _ in distinct):
        return False
    if any(counts.has_failed for counters, _ in distinct for counts in counters.per_group):
        return False
    if len(versions := {counters.histories for counters, _ in distinct}) > 1:
        digests = {(each.channel, *each.digest) for v in versions for each in v if each.digest}
        if len({digest[:-1] for digest in digests}) < len(digests) or clashes(all_counters):
            return False
    if _plainly_matched(distinct):
        return True
    for channel in _by_channel(all_counters).values():
        if len({each.collectives for each in channel.by_rank.values() if not each.destroyed}) > 1:
            return False
    return not (waits(all_counters) or partial_groups(all_counters))


def explain(wait: Wait, seen: ProbeResult, gone: Ranks) -> str:
    """`waited in all_reduce (cell 7, line 2), which rank 1 never called`."""
    peers = name_ranks(wait.peers & gone or wait.peers)
    counterpart = {"send": "recv", "recv": "send"}.get(wait.operation)
    kinds = (each.kind for each in seen.unfinished if each.peer is None)
    operation = wait.operation if counterpart else next(kinds, "a collective")
    place = f" ({seen.line})" if seen.line else ""
    if seen.rank in gone or seen.is_draining:
        waited = f"started {operation}"
    elif (wait.is_queued or seen.next_up) and not seen.in_collective:
        waited = f"waited{place} for the GPU to finish {operation}"
    else:
        waited = f"waited in {seen.call or operation}{place}"
    if wait.has_failed:
        return f"{waited}, and NCCL reported an error. env.NCCL_DEBUG=WARN shows its cause"
    if wait.behind is not None:
        return f"{waited}, which rank {wait.behind} had queued behind a wait for {peers}"
    if wait.clash and seen.next_up and wait.clash[0].split()[0] != operation:
        return f"{waited}, after its {wait.clash[0]} had met the {wait.clash[1]} of {peers}"
    if wait.clash:
        return f"{waited}, whose {wait.clash[0]} met the {wait.clash[1]} of {peers}"
    if wait.timed_out:
        whom = f" for {peers}" if wait.peers else ""
        return f"{waited}{whom}, past the group's timeout of {duration(wait.timeout)}"
    if wait.is_crossed:
        return (
            f"{waited} for {peers}, which had begun another group. Every rank has to call "
            "new_group for every group, in the same order"
        )
    is_within = seen.call and not seen.in_collective and wait.operation == "collective"
    if is_within and waited.startswith("waited in"):  # in forward, say, which the peer did call
        return f"{waited} for {operation}, which {peers} never called"
    if counterpart:
        return f"{waited}, and {peers} never called the matching {counterpart}"
    return f"{waited}, which {peers} never called"
