"""Who waits for whom, worked out from the ranks' ledgers. Pure functions.

Stuck means an operation that a peer has not matched and never will. Time plays no part, so a slow
rank is never taken for a failed one.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ...output.wording import duration
from ...protocol.ranks import Ranks, name_ranks
from .reports import Ledger, Sighting, Tally

Ledgers = Mapping[int, Ledger]  # of the living ranks


@dataclass(frozen=True)
class Wait:
    """An operation that cannot finish until `peers` do their part."""

    operation: str  # "collective", "send", "recv" or "join"
    peers: Ranks
    any_will_do: bool = False
    timeout: float = math.inf
    timed_out: bool = False
    clash: tuple[str, str] | None = None  # the kind of its collective, and of theirs


class _Books:
    """All members' tallies of one backend of one group."""

    def __init__(self) -> None:
        self.tallies: dict[int, Tally] = {}
        self._behind: dict[int, Ranks] = {}

    def behind(self, tally: Tally) -> Ranks:
        """Worked out once for each count, since most ranks share theirs."""
        if tally.collectives not in self._behind:
            self._behind[tally.collectives] = frozenset(
                rank
                for rank in tally.members
                if rank not in self.tallies or self.tallies[rank].collectives < tally.collectives
            )
        return self._behind[tally.collectives] if tally.collectives else frozenset()

    def unread(self, sender: int, receiver: int) -> int:
        """Sends beyond the receives that name the sender; negative if there are more of those."""
        source, sink = self.tallies.get(sender), self.tallies.get(receiver)
        sent = dict(source.sent).get(receiver, 0) if source else 0
        return sent - (dict(sink.received).get(sender, 0) if sink else 0)

    def listening(self, rank: int) -> int:
        return self.tallies[rank].listening if rank in self.tallies else 0


def _books(ledgers: Ledgers) -> dict[tuple[str, str], _Books]:
    books: dict[tuple[str, str], _Books] = defaultdict(_Books)
    for rank, ledger in ledgers.items():
        for tally in ledger.tallies:
            books[tally.group, tally.backend].tallies[rank] = tally
    return books


def _distinct(ledgers: Ledgers) -> list[tuple[Ledger, int]]:
    """With the number of ranks that have each. Those of a node that agree share one object."""
    objects = dict(zip(map(id, ledgers.values()), ledgers.values(), strict=True))
    return [(objects[each], count) for each, count in Counter(map(id, ledgers.values())).items()]


def _plainly_matched(distinct: list[tuple[Ledger, int]]) -> bool:
    """The usual case: only collectives, and as many on every member of each group."""
    level: Counter[tuple[str, str, int, int]] = Counter()
    for ledger, count in distinct:
        if ledger.joining:
            return False
        for tally in ledger.tallies:
            if tally.sent or tally.received or tally.listening or tally.destroyed:
                return False
            level[tally.group, tally.backend, tally.collectives, len(tally.members)] += count
    is_one_level = len({key[:2] for key in level}) == len(level)
    return is_one_level and all(count == members for (*_, members), count in level.items())


def waits(ledgers: Ledgers) -> dict[int, list[Wait]]:
    if _plainly_matched(_distinct(ledgers)):
        return {}
    found: dict[int, list[Wait]] = defaultdict(list)
    for book in _books(ledgers).values():
        for rank, tally in book.tallies.items():
            if not tally.destroyed:
                started = _unmatched(rank, ledgers[rank], book)
                found[rank] += (replace(wait, timeout=tally.timeout) for wait in started)
    arrived: dict[str, set[int]] = defaultdict(set)
    for rank, ledger in ledgers.items():
        for tally in filter(None, (*ledger.tallies, ledger.joining)):
            arrived[tally.group].add(rank)
    for rank, ledger in ledgers.items():
        if (group := ledger.joining) and (absent := group.members - arrived[group.group]):
            found[rank].append(Wait("join", absent, timeout=group.timeout))
    return {rank: unmatched for rank, unmatched in found.items() if unmatched}


def _unmatched(rank: int, ledger: Ledger, book: _Books) -> Iterator[Wait]:
    tally = book.tallies[rank]
    # gloo's count also rises with sends that bypass the group, so ask that something is pending.
    if (behind := book.behind(tally)) and (ledger.gloo_pending or tally.backend != "gloo"):
        yield Wait("collective", behind)
    for peer, _ in tally.sent:
        if book.unread(rank, peer) > book.listening(peer):
            yield Wait("send", frozenset({peer}))
    for peer, _ in tally.received:
        if book.unread(peer, rank) < 0:
            yield Wait("recv", frozenset({peer}))
    if tally.listening:
        others = tally.members - {rank}
        if tally.listening > sum(max(0, book.unread(peer, rank)) for peer in others):
            yield Wait("recv", others, any_will_do=True)


def doomed(unmatched: Mapping[int, list[Wait]], gone: Ranks) -> dict[int, Wait]:
    """Ranks that wait for those that are `gone` from the cell, or for others that do."""
    found: dict[int, Wait] = {}
    lost = set(gone)
    while wave := {
        rank: wait
        for rank in unmatched.keys() - lost
        for wait in reversed(unmatched[rank])
        if (wait.peers <= lost if wait.any_will_do else not wait.peers.isdisjoint(lost))
    }:
        found |= wave
        lost |= wave.keys()
    return found


def overdue(
    seen: Mapping[int, Sighting], unmatched: Mapping[int, list[Wait]], waited: Mapping[int, float]
) -> dict[int, Wait]:
    """Ranks that have `waited` for more seconds than their group's timeout."""
    found = {}
    for rank, seconds in waited.items():
        pending, ledger = unmatched.get(rank, []), seen[rank].ledger
        if not pending and seen[rank].in_collective and ledger and ledger.tallies:
            # The counts agree, as when ranks call different collectives. The group is not known.
            longest = max(tally.timeout for tally in ledger.tallies)
            pending = [Wait("collective", frozenset(), timeout=longest)]
        for wait in pending:
            if seconds > wait.timeout:
                found[rank] = replace(wait, timed_out=True)
    return found


def clashes(seen: Mapping[int, Sighting]) -> dict[int, Wait]:
    """Ranks whose collective has met one of another kind, which no wait will mend."""
    callers: dict[tuple[str, int], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for rank, sighting in seen.items():
        for each in sighting.unfinished:
            callers[each.group, each.number][each.kind].add(rank)
    return {
        rank: wait
        for kinds in callers.values()
        for mine, theirs in itertools.permutations(kinds, 2)
        for wait in [Wait("collective", frozenset(kinds[theirs]), clash=(mine, theirs))]
        for rank in kinds[mine]
    }


def partial_groups(ledgers: Ledgers) -> tuple[str, ...]:
    """Groups that some members have and others lack, having never made or already destroyed it."""
    return tuple(
        {
            group: None
            for (group, _), book in _books(ledgers).items()
            if (holders := [t for t in book.tallies.values() if not t.destroyed])
            and len(holders) < len(holders[0].members)
        }
    )


def in_step(ledgers: Ledgers) -> bool:
    """Whether idle ranks can go on with their groups as they are."""
    distinct = _distinct(ledgers)
    names_agree = len({ledger.group_count for ledger, _ in distinct}) <= 1
    if not names_agree or any(ledger.damaged for ledger, _ in distinct):
        return False
    if _plainly_matched(distinct):
        return True
    for book in _books(ledgers).values():
        if len({t.collectives for t in book.tallies.values() if not t.destroyed}) > 1:
            return False
    return not (waits(ledgers) or partial_groups(ledgers))


def explain(wait: Wait, seen: Sighting, gone: Ranks) -> str:
    """`waited in all_reduce (cell 7, line 2), which rank 1 never called`."""
    peers = name_ranks(wait.peers & gone or wait.peers)
    counterpart = {"send": "recv", "recv": "send"}.get(wait.operation)
    recorded = seen.unfinished[0].kind if seen.unfinished else "a collective"
    call = seen.call or (wait.operation if counterpart else recorded)
    waited = f"waited in {call}" + (f" ({seen.line})" if seen.line else "")
    if wait.clash:
        return f"{waited}, whose {wait.clash[0]} met the {wait.clash[1]} of {peers}"
    if wait.timed_out:
        whom = f" for {peers}" * bool(wait.peers)
        return f"{waited}{whom}, past the group's timeout of {duration(wait.timeout)}"
    if seen.rank in gone:
        waited = f"started {call}"
    if counterpart:
        return f"{waited}, and {peers} never called the matching {counterpart}"
    return f"{waited}, which {peers} never called"
