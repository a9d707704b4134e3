"""Finding the number in a repeated line that counts its steps."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from .fields import rough_numbers

_NAMED = re.compile(r"(?<!/)(?<!per)(?:step|iter|iteration|epoch)\W{0,3}$", re.IGNORECASE)
_SAMPLE_RANKS = 8
_SAMPLE_LINES = 64


def step_in(text: str, column: int) -> int:
    return _whole(rough_numbers(text)[column])


def step_column(outline: str, texts_by_rank: Sequence[Sequence[str]]) -> int | None:
    """Which of an outline's numbers it is, if any.

    It mostly rises. Unless a word such as `step` names it, it also does so at one stride, and the
    ranks share its values, which tells it from a count of tokens or a sample's index.
    """
    by_length = sorted(texts_by_rank, key=len, reverse=True)
    if len(by_length) < 2 or len(by_length[0]) < 2:
        return None
    sample = [
        [list(map(_whole, rough_numbers(text))) for text in texts[:_SAMPLE_LINES]]
        for texts in by_length[:: max(1, len(by_length) // _SAMPLE_RANKS)]
    ]
    merits = {
        column: merit
        for column, before in enumerate(outline.split("#")[:-1])
        if (merit := _merit([[line[column] for line in rank] for rank in sample], before))
    }
    return max(merits, key=merits.__getitem__, default=None)


def _merit(values_by_rank: list[list[int]], before: str) -> float:
    if any(-1 in values for values in values_by_rank):
        return 0
    strides = [b - a for values in values_by_rank for a, b in pairwise(values)]
    rises = Counter(stride for stride in strides if stride > 0)
    if (rising := rises.total() / len(strides)) <= 0.6:
        return 0
    if _NAMED.search(before):
        return 1 + rising
    longest, *others = values_by_rank
    known, highest = set(longest), max(longest)
    shared = [value in known for values in others for value in values if value <= highest]
    steady = 2 * max(rises.values()) >= rises.total()
    agree = 4 * sum(shared) > 3 * len(shared) and 2 * sum(v[0] in known for v in others) > len(
        others
    )
    return rising if steady and agree else 0


def _whole(number: str) -> int:
    digits = number.rstrip(".,:eE+-").replace(",", "")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else -1
