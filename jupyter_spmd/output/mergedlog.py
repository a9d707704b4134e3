"""A cell's merged log as it grows.

Hundreds of ranks can each keep only a few lines. So rows that every rank has passed are folded once
and for all, and the log can be as long as that of a few ranks.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from operator import attrgetter

from ..protocol.ranks import Ranks
from .abridging import Abridged, with_gaps
from .alignment import Aligned
from .cohorts import by_rank
from .merging import Rescued, arrange, is_display, is_gap, rows_of
from .outliers import Noise
from .ranklog import LINE_COST, Entry, RankLog
from .rows import OMITTED, Row, alarm_of

_BUDGET = 450_000
_SETTLE_AFTER_ENTRIES = 2_000
_ENTRIES_AT_A_TIME = 80_000  # so that an interrupt is never kept waiting
_MARGIN = 4  # the last rows may yet be redrawn, and they show which number is the step
_LATE_S = 20  # a rank that has printed no such line this long after the others never will
_SILENT_S = 60  # a rank that has printed nothing for so long is not waited for

Item = Row | Aligned  # displays stay unfolded, since they can be updated


class MergedLog:
    """Owns a transcript's settled rows, and how far they reach into each rank's log."""

    def __init__(self, logs: Mapping[int, RankLog]) -> None:
        self._logs = logs
        self._clearings = self._printed = 0
        self._serials: dict[int, int] = {}
        self._forget()

    def _forget(self) -> None:
        self._settled: Abridged[Item] = Abridged(_BUDGET, _cost, _alarm)
        self._cursors: dict[int, int] = {}
        self._noise = Noise()
        self._first_seen: dict[str, float] = {}  # outlines that only some ranks print

    def rows(self, busy: Ranks, last: int | None = None) -> list[Row]:
        """The log, or about its `last` rows."""
        groups, noise = self._settle(busy), self._noise.copy()
        if last:
            rows = _expand(groups[-last:], noise)
            if len(groups) < last:
                rows[:0] = self._rows_in(self._settled, last)
            return rows[-last:]
        if not self._cursors:
            return _expand(groups, noise)
        whole = self._settled.copy()
        _extend(whole, groups, noise)
        return self._rows_in(whole)

    def _rows_in(self, kept: Abridged[Item], last: int = 0) -> list[Row]:
        parts = kept.head[-last:], kept.rescued.values(), list(kept.tail)[-last:]
        head, rescued, tail = (_expand(part, Noise()) for part in parts)
        if not kept.last_lost:
            return head + tail
        ranks = frozenset(rank for rank, serial in self._serials.items() if serial)
        return with_gaps(head, Row(ranks, OMITTED), rescued, tail)

    def _settle(self, busy: Ranks) -> list[Aligned]:
        """Returns what is not settled."""
        logs = self._logs
        if self._clearings != (clearings := sum(log.clearings for log in logs.values())):
            self._clearings = clearings
            self._forget()
        excerpt = cache(RankLog.excerpt)
        excerpts = {rank: excerpt(log, self._cursors.get(rank, 0)) for rank, log in logs.items()}
        groups = arrange(excerpts, busy)
        self._serials = by_rank(logs, attrgetter("serial"))
        held, printed = sum(map(len, groups)), sum(self._serials.values())
        flooded, self._printed = printed - self._printed > held, printed
        if flooded or held < _SETTLE_AFTER_ENTRIES or not busy:
            return groups
        count = self._passed(groups, busy)
        final = [group for group in groups[:count] if not self._open_in(group)]
        rest = [group for group in groups[:count] if self._open_in(group)] + groups[count:]
        _extend(self._settled, final, self._noise)
        for group in final:
            for rank, entry in group.items():
                self._cursors[rank] = max(entry.serial, self._cursors.get(rank, 0))
        return rest

    def _open_in(self, group: Aligned) -> int:
        return sum(entry.serial > self._serials[rank] for rank, entry in group.items())

    def _passed(self, groups: list[Aligned], busy: Ranks) -> int:
        """How many groups no rank is still going to join."""
        newest = max(log.time for log in self._logs.values())
        watched = busy & self._logs.keys()
        active = [rank for rank in watched if newest - self._logs[rank].time < _SILENT_S]
        if len(self._first_seen) > _BUDGET // LINE_COST:
            self._first_seen.clear()

        @cache
        def printers(outline: str) -> set[int]:
            return {rank for rank in active if self._logs[rank].printed[outline]}

        def is_complete(group: Aligned, first: Entry) -> bool:
            since = self._first_seen.setdefault(first.outline, first.time)
            return newest - since > _LATE_S and group.keys() >= printers(first.outline)

        count = entries = 0
        awaited: set[str] = set()  # outlines in which a rank may be behind
        for at, group in enumerate(groups, 1):
            entries += len(group)
            unfinished = self._open_in(group)
            if (count and entries > _ENTRIES_AT_A_TIME) or 0 < unfinished < len(group):
                break
            if unfinished or is_gap(group) or isinstance(group, Rescued):
                continue
            first = next(iter(group.values()))
            if group.keys() >= watched:
                awaited.clear()
            elif is_complete(group, first):
                awaited.discard(first.outline)
            else:
                awaited.add(first.outline)
            if not awaited and len(groups) - at >= _MARGIN:
                count = at
        return count


def _extend(kept: Abridged[Item], groups: list[Aligned], noise: Noise) -> None:
    for group in groups:
        if is_gap(group):
            kept.skip(group)
        else:
            for item in [group] if is_display(group) else rows_of(group, noise):
                kept.add(item)


def _expand(items: Iterable[Item], noise: Noise) -> list[Row]:
    return [row for x in items for row in ([x] if isinstance(x, Row) else rows_of(x, noise))]


def _cost(item: Item) -> int:
    if isinstance(item, Row):
        return len(item.text) + LINE_COST + len(item.ranks) // 16
    return LINE_COST + len(item)


def _alarm(item: Item) -> Hashable:
    if isinstance(item, Row):
        return alarm_of(item)
    return next((entry for entry in item.values() if entry.in_place), None)
