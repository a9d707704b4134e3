"""How far the ranks' GPUs can get with what is queued on them. Pure functions.

A rank's code runs ahead of its GPU. So an operation that every peer has started may still be
running, or may lie behind one that will never end. Only the first is worth waiting for.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ....protocol.ranks import Ranks
from ...messages.recovery import GroupCounters, Operation
from .diagnosis import Clash, Seen, Wait, counters_of

_COUNTERPART = {"send": "recv", "recv": "send"}

_Line = tuple[str, str, int | None]  # a channel's collectives, or its sends to one peer, and so on


@dataclass(frozen=True)
class Queues:
    blocked: dict[int, Wait]  # ranks whose GPU cannot finish its next operation
    moving: Ranks  # those whose GPU will, given time


def analyse(seen: Seen, clashes: Mapping[str, Clash]) -> Queues:
    """Tell blocked GPUs from moving ones, by the results of a detailed probe."""
    per_group: dict[str, dict[int, GroupCounters]] = defaultdict(dict)
    for rank, counters in counters_of(seen).items():
        for counts in counters.per_group:
            per_group[counts.channel][rank] = counts
    sharers: dict[tuple[Operation, int | None], set[int]] = defaultdict(set)
    for rank, result in seen.items():
        for operation in result.next_up:
            if rank in per_group[operation.channel]:
                # A collective is worked out once for all ranks that have come to it.
                sharers[operation, None if operation.peer is None else rank].add(rank)
    blocked: dict[int, Wait] = {}
    for (operation, _), ranks in sharers.items():
        clash = clashes.get(operation.channel)
        if clash and operation.peer is None and operation.number >= clash.number:
            some = next(iter(clash.waits.values()))
            blocked |= {rank: clash.waits.get(rank, some) for rank in ranks}
        elif wait := _unmatched(operation, min(ranks), per_group[operation.channel]):
            blocked |= dict.fromkeys(ranks, wait)
    oldest = {rank: {_line(o): o.number for o in each.unfinished} for rank, each in seen.items()}
    wave = dict(blocked)
    while wave:
        causes, wave = wave, {}
        for (operation, _), ranks in sharers.items():
            if free := ranks - blocked.keys():
                wait = _inherited(operation, min(ranks), causes, oldest)
                wave |= dict.fromkeys(free, wait) if wait else {}
        blocked |= wave
    return Queues(blocked, frozenset[int]().union(*sharers.values()).difference(blocked))


def _line(operation: Operation) -> _Line:
    return operation.channel, "" if operation.peer is None else operation.kind, operation.peer


def _unmatched(
    operation: Operation, rank: int, per_group: Mapping[int, GroupCounters]
) -> Wait | None:
    def started(peer: int) -> int:
        if not (counts := per_group.get(peer)):
            return 0
        if operation.peer is None:
            return counts.collectives
        return dict(counts.received if operation.kind == "send" else counts.sent).get(rank, 0)

    own = per_group[rank]
    partners = own.members if operation.peer is None else {operation.peer}
    if not (absent := frozenset(peer for peer in partners if started(peer) < operation.number)):
        return None
    name = "collective" if operation.peer is None else operation.kind
    return Wait(name, absent, timeout=own.timeout, is_queued=True)


def _inherited(
    operation: Operation,
    rank: int,
    blocked: Mapping[int, Wait],
    oldest: Mapping[int, Mapping[_Line, int]],
) -> Wait | None:
    """The wait of a blocked partner that has yet to finish its part of the operation."""
    name, theirs, partners = "collective", _line(operation), set(blocked)
    if operation.peer is not None:
        name, theirs = operation.kind, (operation.channel, _COUNTERPART[operation.kind], rank)
        partners &= {operation.peer}
    for peer in sorted(partners):
        if oldest[peer].get(theirs, operation.number + 1) <= operation.number:
            return replace(blocked[peer], operation=name, behind=peer, is_queued=True)
    return None
