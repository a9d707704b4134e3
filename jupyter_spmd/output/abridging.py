"""Keeping the start and the end of a long sequence, and the first of each alarm in between."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from .rows import OMITTED, Row, alarm_of

T = TypeVar("T")


class Abridged(Generic[T]):
    """Of the budget, the start gets a third, the alarms up to a fifth, and the end the rest."""

    def __init__(
        self, budget: int, cost: Callable[[T], int], alarm: Callable[[T], Hashable]
    ) -> None:
        self.budget, self._cost, self._alarm = budget, cost, alarm
        self._alarm_room = budget // 5
        self.head: list[T] = []
        self.rescued: dict[Hashable, T] = {}
        self.tail: deque[T] = deque()
        self.last_lost: T | None = None
        self.size = self._head_size = self._rescued_size = 0

    def add(self, item: T) -> None:
        self.extend([item])

    def extend(self, items: list[T]) -> None:
        costs, at = list(map(self._cost, items)), 0
        self.size += sum(costs)
        room = 0 if self.tail or self.last_lost else self.budget // 3 - self._head_size
        while at < len(items) and 0 < room >= costs[at]:
            room -= costs[at]
            at += 1
        self.head += items[:at]
        self._head_size += sum(costs[:at])
        self.tail += items[at:]
        self._trim()

    def skip(self, item: T) -> None:
        """Leave out this item, and so all that has come since the start."""
        while self.tail:
            self._lose_oldest()
        self._lose(item)

    def pop(self) -> T | None:
        """Take back the latest item."""
        if self.tail:
            item = self.tail.pop()
        elif self.head and not self.last_lost:
            item = self.head.pop()
            self._head_size -= self._cost(item)
        else:
            return None
        self.size -= self._cost(item)
        return item

    def shrink(self, budget: int) -> None:
        self._alarm_room = budget // 5
        self._fit(budget)

    def thin_out(self) -> None:
        """Keep less of the start and the end, and as many alarms."""
        self._fit(self.budget // 6)

    def _fit(self, budget: int) -> None:
        self.budget = budget
        while self.head and self._head_size > budget // 3:
            item = self.head.pop()
            self._head_size -= self._cost(item)
            if self.last_lost:
                self.size -= self._cost(item)
                self._rescue(item)
            else:
                self.tail.appendleft(item)
        self._trim()

    def copy(self) -> Abridged[T]:
        twin = copy.copy(self)
        twin.head, twin.rescued, twin.tail = self.head.copy(), self.rescued.copy(), self.tail.copy()
        return twin

    def _trim(self) -> None:
        tail, cost, alarm = self.tail, self._cost, self._alarm  # a flood's every line comes here
        while self.size > self.budget and len(tail) > 1:
            self.last_lost = item = tail.popleft()
            self.size -= cost(item)
            if alarm(item):
                self._rescue(item)

    def _lose_oldest(self) -> None:
        item = self.tail.popleft()
        self.size -= self._cost(item)
        self._lose(item)

    def _lose(self, item: T) -> None:
        self.last_lost = item
        self._rescue(item)

    def _rescue(self, item: T) -> None:
        alarm = self._alarm(item)
        if alarm and alarm not in self.rescued:
            cost = self._cost(item)
            if self._rescued_size + cost <= self._alarm_room:
                self.rescued[alarm] = item
                self._rescued_size += cost
                self.size += cost


def with_gaps(head: list[Row], gap: Row, rescued: list[Row], tail: Iterable[Row]) -> list[Row]:
    return [*head, gap, *rescued, *[gap] * bool(rescued), *tail]


def abridge(rows: list[Row], budget: int, cost: Callable[[Row], int]) -> list[Row]:
    """Rows that cost at most `budget`, not counting those that mark what was left out."""
    total = 0
    if all((total := total + cost(row)) <= budget for row in rows):
        return rows
    kept = Abridged(budget, cost, alarm_of)
    for row in rows:
        kept.skip(row) if row.is_gap else kept.add(row)
    middle = rows[len(kept.head) : len(rows) - len(kept.tail)]
    if not middle:
        return rows
    gap = Row(frozenset().union(*{row.ranks for row in middle}), OMITTED)
    return with_gaps(kept.head, gap, list(kept.rescued.values()), kept.tail)
