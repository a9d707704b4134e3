"""Merging the logs of many ranks into one, keeping each rank's order.

The result depends only on what each rank printed, not on when it arrived.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..protocol.events import Display
from ..protocol.ranks import Ranks, format_ranks
from .folding import fold
from .ranklog import OMITTED, Entry, Key

Aligned = dict[int, Entry]


@dataclass(frozen=True)
class Row:
    ranks: Ranks
    text: str
    rich: Display | None = None

    @property
    def label(self) -> str:
        return f"[{format_ranks(self.ranks)}]"

    def __str__(self) -> str:
        return "\n".join(f"{self.label} {line}" for line in self.text.split("\n"))


def merge(logs: Mapping[int, Sequence[Entry]], last: int | None = None) -> list[Row]:
    """The merged log, or about its `last` rows."""
    aligned = _tidy_omission(list(align(logs)))
    return [row for entries in aligned[-last if last else 0 :] for row in rows_of(entries)]


def align(logs: Mapping[int, Sequence[Entry]]) -> Iterator[Aligned]:
    """Groups of entries that belong together, in an order that agrees with every rank's.

    A key is ready once every rank that still has it has it next. So a line that only some ranks
    print comes out before the common line that follows it.
    """
    to_come = Counter(entry.key for log in logs.values() for entry in log)
    cursors = {rank: iter(log) for rank, log in logs.items()}
    waiting: dict[Key, Aligned] = {}
    ready: list[tuple[int, Key]] = []

    def advance(rank: int) -> None:
        if entry := next(cursors[rank], None):
            group = waiting.setdefault(entry.key, {})
            group[rank] = entry
            if len(group) == to_come[entry.key]:
                heapq.heappush(ready, (min(group), entry.key))

    for rank in logs:
        advance(rank)
    while waiting:
        taken: Aligned = {}
        for key in [heapq.heappop(ready)[1]] if ready else _break_deadlock(waiting):
            to_come[key] -= len(waiting[key])
            taken |= waiting.pop(key)
        yield taken
        for rank in taken:
            advance(rank)


def _break_deadlock(waiting: dict[Key, Aligned]) -> list[Key]:
    """Ranks disagree on the order. The fewest go first, as theirs is most likely an extra line."""
    odd = min(waiting, key=lambda key: (len(waiting[key]), min(waiting[key])))
    texts = {entry.text for entry in waiting[odd].values()}
    return [key for key, group in waiting.items() if texts == {e.text for e in group.values()}]


def _tidy_omission(aligned: list[Aligned]) -> list[Aligned]:
    """Ranks cut their logs at different lines. Drop rows that all printed but only some kept."""
    outlines = [next(iter(entries.values())).key[0] for entries in aligned]
    if OMITTED not in outlines:
        return aligned
    cut = outlines.index(OMITTED)
    whole = [at for at, entries in enumerate(aligned) if entries.keys() >= aligned[cut].keys()]
    common = {outlines[at] for at in whole} - {OMITTED}
    before = max((at for at in whole if at < cut), default=cut)
    after = min((at for at in whole if at > cut), default=cut)
    return [
        entries
        for at, entries in enumerate(aligned)
        if not (before < at < after and outlines[at] in common)
    ]


def rows_of(entries: Aligned) -> list[Row]:
    texts = {rank: entry.text for rank, entry in entries.items() if entry.rich is None}
    rows = [Row(ranks, text) for ranks, text in fold(texts)]
    pending = sorted(entries.keys() - texts.keys())
    while pending:
        first = entries[pending[0]]
        same = frozenset(rank for rank in pending if _data(entries[rank]) == _data(first))
        rows.append(Row(same, first.text, first.rich))
        pending = [rank for rank in pending if rank not in same]
    return rows


def _data(entry: Entry) -> object:
    return entry.rich and entry.rich.data
