"""Deciding which entries of different ranks belong together, in an order that suits every rank."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from .fields import outline
from .ranklog import DISPLAY, Entry
from .steps import step_columns, steps_in

Aligned = dict[int, Entry]
Steps = tuple[float, ...]
Shape = tuple[Hashable, Steps]  # what entries that belong together share
Logs = Mapping[int, Sequence[Entry]]
Twins = Mapping[
    int, Sequence[int]
]  # all ranks that have a log, by the first, which stands for them

_Value = TypeVar("_Value")

_MOST_CANDIDATES = 8  # weighed when ranks disagree on the order
_AT_ONCE_S = 0.25


def shapes(
    logs: Logs, by_occurrence: bool = False, twins: Twins | None = None
) -> Callable[[Entry], Shape]:
    """Lines belong together if they have one outline and, where these logs show steps, one step.

    Without steps they are paired as they come or, with `by_occurrence`, the nth with the nth.
    """
    texts: dict[str, dict[int, list[str]]] = {}
    for rank, log in logs.items():
        for entry in log:
            texts.setdefault(entry.outline, {}).setdefault(rank, []).append(entry.text)
    world = sum(map(len, twins.values())) if twins else len(logs)

    def in_order(by_rank: dict[int, list[str]]) -> list[list[str]]:
        by_rank = _for_twins(by_rank, twins) if twins else by_rank
        return [by_rank[rank] for rank in sorted(by_rank)]

    columns = {
        shape: step_columns(shape, in_order(by_rank), world)
        for shape, by_rank in texts.items()
        if "#" in shape
    }

    def shape_of(entry: Entry) -> Shape:
        if entry.outline is DISPLAY:
            return (not entry.is_widget and entry.shown) or (DISPLAY, outline(entry.text)), ()
        if counting := columns.get(entry.outline):
            return entry.outline, steps_in(entry.text, counting)
        return (entry.outline, entry.occurrence) if by_occurrence else entry.outline, ()

    return shape_of


def _for_twins(values: dict[int, _Value], twins: Twins) -> dict[int, _Value]:
    return {twin: value for rank, value in values.items() for twin in twins[rank]}


class _Ready:
    """Unrelated lines come as they were printed, and those printed at once by step and by rank."""

    def __init__(self) -> None:
        self._later: list[tuple[float, Steps, int, Shape]] = []
        self._now: list[tuple[Steps, int, Shape]] = []
        self._until = 0.0

    def add(self, shape: Shape, group: Aligned) -> None:
        heapq.heappush(self._later, (_time_of(group), shape[1], min(group), shape))

    def take(self) -> Shape | None:
        if self._later and not self._now and self._later[0][0] >= self._until:
            self._until = self._later[0][0] + _AT_ONCE_S
        while self._later and self._later[0][0] < self._until:
            heapq.heappush(self._now, heapq.heappop(self._later)[1:])
        return heapq.heappop(self._now)[2] if self._now else None


def _time_of(group: Aligned) -> float:
    return min(entry.time for entry in group.values())


def align(
    logs: Logs, shape_of: Callable[[Entry], Shape], twins: Twins | None = None
) -> Iterator[Aligned]:
    """A shape is ready once every rank that still has it has it next.

    So a line that only some ranks print comes out before the common line that follows it.
    """
    shaped = {rank: list(map(shape_of, log)) for rank, log in logs.items()}
    left = {rank: Counter(each) for rank, each in shaped.items()}
    holders = Counter(itertools.chain.from_iterable(left.values()))
    all_holders, total = holders.copy(), Counter(itertools.chain.from_iterable(shaped.values()))
    weight = {rank: len(twins[rank]) if twins else 1 for rank in logs}
    for rank in twins or ():
        for shape, count in left[rank].items() if weight[rank] > 1 else ():
            all_holders[shape] += weight[rank] - 1
            total[shape] += (weight[rank] - 1) * count
    cursors = {rank: zip(shaped[rank], log, strict=True) for rank, log in logs.items()}
    waiting: dict[Shape, Aligned] = {}
    ready = _Ready()

    def weigh(group: Aligned) -> int:
        return sum(map(weight.__getitem__, group))

    def advance(rank: int) -> None:
        if following := next(cursors[rank], None):
            shape, entry = following
            group = waiting.setdefault(shape, {})
            group[rank] = entry
            if len(group) == holders[shape]:
                ready.add(shape, group)

    def extra_first(shape: Shape) -> tuple[bool, int, Steps, int]:
        """An extra line is one that these ranks have more of than the others, and few have next."""
        group = waiting[shape]
        theirs, having = sum(left[rank][shape] * weight[rank] for rank in group), weigh(group)
        surplus = theirs * all_holders[shape] > total[shape] * having
        return not surplus, having, shape[1], min(group)

    for rank in logs:
        advance(rank)
    while waiting:
        shape = ready.take() or min(itertools.islice(waiting, _MOST_CANDIDATES), key=extra_first)
        taken = waiting.pop(shape)
        yield _for_twins(taken, twins) if twins else taken
        total[shape] -= weigh(taken)
        for rank in taken:
            left[rank][shape] -= 1
            if not left[rank][shape]:
                holders[shape] -= 1
                all_holders[shape] -= weight[rank]
        for rank in taken:
            advance(rank)
