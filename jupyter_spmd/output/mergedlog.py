"""A cell's merged log as it grows.

Hundreds of ranks can each keep only a few lines. So rows that every rank has passed are folded once
and for all, and the log can be as long as that of a few ranks.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from ..protocol.ranks import Ranks
from .abridging import Abridged, with_gaps
from .alignment import Aligned
from .merging import Rescued, arrange, is_display, is_gap, rows_of
from .ranklog import LINE_COST, RankLog
from .rows import OMITTED, Row, alarm_of

_BUDGET = 450_000
_SETTLE_AFTER_ENTRIES = 2_000
_ENTRIES_AT_A_TIME = 40_000  # so that an interrupt is never kept waiting
_MARGIN = 4  # a rank's last lines may yet be redrawn, or turn out to be of another step

Item = Row | Aligned  # displays stay unfolded, since they can be updated


class MergedLog:
    def __init__(self, logs: Mapping[int, RankLog]) -> None:
        self._logs = logs
        self._clearings = self._printed = 0
        self._forget()

    def _forget(self) -> None:
        self._settled: Abridged[Item] = Abridged(_BUDGET, _cost, _alarm)
        self._cursors: dict[int, int] = {}

    def rows(self, busy: Ranks, last: int | None = None) -> list[Row]:
        """The log, or about its `last` rows."""
        groups = self._settle(busy)
        if last:
            rows = _expand(groups[-last:])
            if len(groups) < last:
                rows[:0] = self._rows_in(self._settled, last)
            return rows[-last:]
        if not self._cursors:
            return _expand(groups)
        whole = self._settled.copy()
        _extend(whole, groups)
        return self._rows_in(whole)

    def _rows_in(self, kept: Abridged[Item], last: int = 0) -> list[Row]:
        head, tail = _expand(kept.head[-last:]), _expand(list(kept.tail)[-last:])
        if not kept.last_lost:
            return head + tail
        ranks = frozenset(rank for rank, log in self._logs.items() if log.serial)
        return with_gaps(head, Row(ranks, OMITTED), _expand(kept.rescued.values()), tail)

    def _settle(self, busy: Ranks) -> list[Aligned]:
        """Returns what is not settled."""
        logs = self._logs
        if self._clearings != (clearings := sum(log.clearings for log in logs.values())):
            self._clearings = clearings
            self._forget()
        excerpts = {rank: log.excerpt(self._cursors.get(rank, 0)) for rank, log in logs.items()}
        groups = arrange(excerpts, busy)
        held, printed = sum(map(len, groups)), sum(log.serial for log in logs.values())
        flooded, self._printed = printed - self._printed > held, printed
        if flooded or held < _SETTLE_AFTER_ENTRIES or not (watched := busy & logs.keys()):
            return groups
        count = entries = 0
        for at, group in enumerate(groups, 1):
            entries += len(group)
            if count and entries > _ENTRIES_AT_A_TIME:
                break
            if len(group) >= len(watched) and self._all_have_passed(group, watched):
                count = at
        _extend(self._settled, groups[:count])
        for group in groups[:count]:
            for rank, entry in group.items():
                self._cursors[rank] = max(entry.serial, self._cursors.get(rank, 0))
        return groups[count:]

    def _all_have_passed(self, group: Aligned, ranks: Ranks) -> bool:
        return not (is_gap(group) or isinstance(group, Rescued)) and all(
            rank in group and group[rank].serial + _MARGIN <= self._logs[rank].serial
            for rank in ranks
        )


def _extend(kept: Abridged[Item], groups: list[Aligned]) -> None:
    for group in groups:
        if is_gap(group):
            kept.skip(group)
        else:
            for item in [group] if is_display(group) else rows_of(group):
                kept.add(item)


def _expand(items: Iterable[Item]) -> list[Row]:
    return [row for item in items for row in ([item] if isinstance(item, Row) else rows_of(item))]


def _cost(item: Item) -> int:
    if isinstance(item, Row):
        return len(item.text) + LINE_COST + len(item.ranks) // 16
    return LINE_COST + len(item)


def _alarm(item: Item) -> Hashable:
    return isinstance(item, Row) and alarm_of(item)
