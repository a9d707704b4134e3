"""Finding the numbers in a repeated line that count its steps."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from .fields import rough_numbers

_NAMED = re.compile(r"(?<!/)(?<!per)(?:step|iter|iteration|epoch)\W{0,3}$", re.IGNORECASE)
_MEASURE_OF_ONE = re.compile(r"(?:after|before|this|last|each|in)\w+[:=]$", re.IGNORECASE)
_UNIT = re.compile(r"%|[mµun]?s(?![a-z])|sec|[kKMGT]i?B")
_COUNT = re.compile(
    r"([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,15}(?:\.[0-9]+)?)(?![0-9eE]|-[0-9]|:[0-9]{2}:)"
)
_SAMPLE_RANKS = 8
_SAMPLE_LINES = 64
_NO_COUNT = -1.0

Values = list[list[float]]  # one number of a line, by rank and then by line


def steps_in(text: str, columns: Sequence[int]) -> tuple[float, ...]:
    numbers = rough_numbers(text)
    return tuple(_count(numbers[column]) for column in columns)


def step_columns(outline: str, texts_by_rank: Sequence[Sequence[str]], world: int) -> list[int]:
    """Which of an outline's numbers they are. `texts_by_rank` has the ranks that printed it."""
    by_length = sorted(texts_by_rank, key=len, reverse=True)
    words = outline.split("#")
    if min(len(by_length), len(by_length[0])) < 2 and not any(map(_NAMED.search, words)):
        return []
    sample = [
        [list(map(_count, rough_numbers(text))) for text in texts[:_SAMPLE_LINES]]
        for texts in by_length[:: max(1, len(by_length) // _SAMPLE_RANKS)]
    ]
    # What all ranks print equally often with values of their own is a measurement.
    occasional = 2 * len(by_length) <= world or len(by_length[0]) != len(by_length[-1])
    columns = []
    for column, (before, after) in enumerate(pairwise(words)):
        values = [[line[column] for line in rank] for rank in sample]
        if any(_NO_COUNT in each for each in values):
            continue
        if _NAMED.search(before):
            own = occasional and not (_MEASURE_OF_ONE.search(before) or _UNIT.match(after))
            counts = _rises(values) >= 0.5 and (own or _shared(values) > 0.5)
        else:
            counts = _is_steady(values) and _shared(values) > 0.75 and not _UNIT.match(after)
        columns += [column] * counts
    return columns


def _strides(values: Values) -> list[float]:
    return [b - a for each in values for a, b in pairwise(each)]


def _rises(values: Values) -> float:
    """The share of its changes that go up."""
    changes = [stride > 0 for stride in _strides(values) if stride]
    return sum(changes) / len(changes) if changes else 1


def _is_steady(values: Values) -> bool:
    strides = _strides(values)
    rises = Counter(stride for stride in strides if stride > 0 and stride.is_integer())
    return rises.total() > 0.6 * len(strides) and 2 * max(rises.values()) >= rises.total()


def _shared(values: Values) -> float:
    """How far the ranks have the same values, as they do not for tokens or a sample's index."""
    longest, *others = values
    known, highest = set(longest), max(longest)
    if len(longest) < 2 or not others or 2 * sum(v[0] in known for v in others) < len(others):
        return 0
    shared = [value in known for each in others for value in each if value <= highest]
    return sum(shared) / len(shared)


def _count(number: str) -> float:
    match = _COUNT.match(number)
    return float(match[1].replace(",", "")) if match else _NO_COUNT
