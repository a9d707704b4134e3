"""Rank sets, written `3`, `0,2`, `0-3,6`, `all` or `leaders`."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TypeVar

from .errors import SpmdError

Ranks = frozenset[int]
RankSelection = str | int | Iterable[int]

_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_SPELLINGS = "Write ranks as 3, 0,2, 0-3,6, all or leaders."

_Value = TypeVar("_Value")


def ranks_by_value(values: Mapping[int, _Value]) -> dict[_Value, list[int]]:
    """Which ranks have each value, in order of rank."""
    ranks_of: dict[_Value, list[int]] = {}
    for rank in sorted(values):
        ranks_of.setdefault(values[rank], []).append(rank)
    return ranks_of


def format_ranks(ranks: Iterable[int]) -> str:
    """`{0, 1, 2, 6}` becomes `0-2,6`."""
    ordered = sorted(ranks)
    if len(ordered) > 1 and ordered[-1] - ordered[0] + 1 == len(ordered):
        return f"{ordered[0]}-{ordered[-1]}"
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2`, for use in a sentence."""
    text = format_ranks(ranks)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def read_ranks(text: str) -> Ranks:
    """The inverse of `format_ranks`."""
    return frozenset(chain.from_iterable(_spans(text)))


def select_ranks(selection: RankSelection, world_size: int, per_node: int) -> Ranks:
    """The ranks that a user means, checked against the size of the world."""
    if isinstance(selection, str):
        # Brackets are allowed so that a label or a printed list can be pasted.
        text = re.sub(r"\s*([-,])\s*", r"\1", selection.strip("[]() \t").lower())
        if text == "all":
            return frozenset(range(world_size))
        if text == "leaders":
            return frozenset(range(0, world_size, per_node))
        spans: Iterable[range] = _spans(text)
    else:
        numbers = selection if isinstance(selection, Iterable) else [selection]
        spans = (range(rank, rank + 1) for rank in map(_as_rank, numbers))
    selected: set[int] = set()
    for span in spans:
        for rank in (span[0], span[-1]):
            if not 0 <= rank < world_size:
                raise SpmdError(
                    f"There is no rank {rank}: this allocation has {name_ranks(range(world_size))}."
                )
        selected.update(span)
    if not selected:
        raise SpmdError(f"No rank was selected. {_SPELLINGS}")
    return frozenset(selected)


def _as_rank(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise SpmdError(f"{value!r} is not a rank. Ranks are whole numbers.") from None


def _spans(text: str) -> list[range]:
    spans = []
    for part in filter(None, text.split(",")):
        match = _SPAN.fullmatch(part)
        if not match:
            raise SpmdError(f"{part[:40]!r} is not a rank or a range of ranks. {_SPELLINGS}")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise SpmdError(f"The range {part} runs backwards. Write {last}-{first}.")
        spans.append(range(first, last + 1))
    return spans
