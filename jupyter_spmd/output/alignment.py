"""Deciding which entries of different ranks belong together, in an order that suits every rank."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from .fields import outline
from .ranklog import DISPLAY, Entry
from .steps import step_column, step_in

Aligned = dict[int, Entry]
Shape = tuple[Hashable, int]  # what entries that belong together share; the second is their step
Logs = Mapping[int, Sequence[Entry]]

_MOST_CANDIDATES = 8  # weighed when ranks disagree on the order


def shapes(logs: Logs, by_occurrence: bool = False) -> Callable[[Entry], Shape]:
    """Lines belong together if they have one outline and, where these logs show steps, one step.

    Without steps they are paired as they come or, with `by_occurrence`, the nth with the nth.
    """
    texts: dict[str, dict[int, list[str]]] = {}
    for rank, log in logs.items():
        for entry in log:
            texts.setdefault(entry.outline, {}).setdefault(rank, []).append(entry.text)
    columns = {
        shape: step_column(shape, list(by_rank.values()))
        for shape, by_rank in texts.items()
        if "#" in shape
    }

    def shape_of(entry: Entry) -> Shape:
        if entry.outline is DISPLAY:
            return entry.shown or (DISPLAY, outline(entry.text)), -1
        if (column := columns.get(entry.outline)) is not None:
            return entry.outline, step_in(entry.text, column)
        return entry.outline, entry.occurrence if by_occurrence else -1

    return shape_of


def align(logs: Logs, shape_of: Callable[[Entry], Shape]) -> Iterator[Aligned]:
    """A shape is ready once every rank that still has it has it next.

    So a line that only some ranks print comes out before the common line that follows it.
    """
    shaped = {rank: list(map(shape_of, log)) for rank, log in logs.items()}
    left = {rank: Counter(each) for rank, each in shaped.items()}
    holders = Counter(itertools.chain.from_iterable(left.values()))
    total = Counter(itertools.chain.from_iterable(shaped.values()))
    cursors = {rank: zip(shaped[rank], log, strict=True) for rank, log in logs.items()}
    waiting: dict[Shape, Aligned] = {}
    ready: list[tuple[int, int, Shape]] = []

    def advance(rank: int) -> None:
        if following := next(cursors[rank], None):
            shape, entry = following
            group = waiting.setdefault(shape, {})
            group[rank] = entry
            if len(group) == holders[shape]:
                heapq.heappush(ready, (shape[1], min(group), shape))

    def extra_first(shape: Shape) -> tuple[bool, int, int, int]:
        """An extra line is one that these ranks have more of than the others, and few have next."""
        group = waiting[shape]
        theirs = sum(left[rank][shape] for rank in group)
        surplus = theirs * holders[shape] > total[shape] * len(group)
        return not surplus, len(group), shape[1], min(group)

    for rank in logs:
        advance(rank)
    while waiting:
        if ready:
            shape = heapq.heappop(ready)[2]
        else:
            shape = min(itertools.islice(waiting, _MOST_CANDIDATES), key=extra_first)
        taken = waiting.pop(shape)
        yield taken
        total[shape] -= len(taken)
        for rank in taken:
            left[rank][shape] -= 1
            holders[shape] -= not left[rank][shape]
        for rank in taken:
            advance(rank)
