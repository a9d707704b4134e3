"""Lines of a flood, left unread until somebody looks. By then most have scrolled away."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from .fields import outline, zero_digits
from .screen import visible


class Lines(NamedTuple):
    text: str  # with no end on the last
    time: float
    cost: int


class Backlog:
    """Owns the unread lines of one rank's log."""

    def __init__(self, line_cost: int) -> None:
        self._line_cost = line_cost
        self._parts: deque[Lines] = deque()
        self.cost = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def copy(self) -> Backlog:
        twin = Backlog(self._line_cost)
        twin._parts, twin.cost = self._parts.copy(), self.cost
        return twin

    def add(self, text: str, time: float, budget: int) -> Iterator[Lines]:
        """Yields the oldest lines, for as long as the later ones would fill the budget."""
        cut = text.rfind("\n", 0, max(0, len(text) - budget))
        for part in [text] if cut < 0 else [text[:cut], text[cut + 1 :]]:
            cost = len(part) + 1 + (part.count("\n") + 1) * (self._line_cost - 1)
            self._parts.append(Lines(part, time, cost))
            self.cost += cost
        while len(self._parts) > 1 and self.cost - self._parts[0].cost >= budget:
            self.cost -= self._parts[0].cost
            yield self._parts.popleft()

    def take(self) -> deque[Lines]:
        parts, self._parts, self.cost = self._parts, deque(), 0
        return parts


def count_outlines(text: str) -> Counter[str]:
    """Lines that differ only in their digits are read once."""
    alike = Counter(zero_digits(text).split("\n"))
    counts: Counter[str] = Counter()
    outlines = outline("\n".join(map(visible, alike))).split("\n")
    for shape, count in zip(outlines, alike.values(), strict=True):
        counts[shape] += count
    return counts
