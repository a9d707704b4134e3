"""Finding the ranks whose numbers in one line are far from the others'."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from .fields import Kind, kind_of, value_of
from .wording import without_colour

_FEWEST_RANKS = 4  # among fewer, nobody can say which is the odd one
_SPREADS = 8  # a far value is this many times further from the median than three in four are
_LEAST_SHARE = 0.25  # and differs from the median by this much of it
_IDENTIFIER = re.compile(
    r"(?:[a-z.]|(?<![a-z])(?:[ptu]?id|port|rank|cuda|gpu|device|node|seed|thread|process)\W{0,3})$",
    re.IGNORECASE,
)
_UNIT = re.compile(r" ?(?:%|[mµun]?s\b|sec|min|[kKMGT]i?B|\w*/s)")
_BAR_RATE = re.compile(r"(?:it/s|s/it)[],]")  # of the last few items only

Reasons = tuple[
    tuple[int, bool], ...
]  # the places of a rank's odd fields, and whether each is high


def find_outliers(
    pieces: Mapping[int, Sequence[str]], varying: Sequence[int]
) -> dict[int, Reasons]:
    """`pieces` is each rank's line, split, and `varying` the places of the fields that differ."""
    if len(pieces) < _FEWEST_RANKS:
        return {}
    sample = next(iter(pieces.values()))
    columns = {
        place: column
        for place in varying
        if _is_measured(sample, place)
        and not _follows_the_rank(column := {rank: line[place] for rank, line in pieces.items()})
    }
    reasons: dict[int, Reasons] = {}
    for place, column in columns.items():
        odd = _far(column, len(columns))
        if not odd and len(columns) == 1 and not _UNIT.match(sample[place + 1]):
            odd = _dissenting(column)
        for rank, high in odd.items():
            reasons[rank] = (*reasons.get(rank, ()), (place, high))
    return reasons if 2 * len(reasons) < len(pieces) else {}


def _is_measured(line: Sequence[str], place: int) -> bool:
    before = line[place - 1]
    # torch's log lines have the pid right after the time.
    after_a_clock = place > 1 and before == " " and kind_of(line[place - 2]) is Kind.CLOCK
    named = _IDENTIFIER.search(without_colour("".join(line[max(0, place - 3) : place]))[-12:])
    jumpy = _BAR_RATE.match(line[place + 1])
    return kind_of(line[place]) is Kind.NUMBER and not (after_a_clock or named or jumpy)


def _follows_the_rank(column: Mapping[int, str]) -> bool:
    return all(field == str(rank) for rank, field in column.items())


def _far(column: Mapping[int, str], columns: int) -> dict[int, bool]:
    values = {rank: float(field.replace(",", "")) for rank, field in column.items()}
    ordered = sorted(values.values())
    if not math.isfinite(ordered[-1] - ordered[0]):
        return {}
    median, core = ordered[len(ordered) // 2], math.ceil(len(ordered) * 3 / 4)
    spread = sorted(abs(value - median) for value in ordered)[core - 1]
    typical = next(column[rank] for rank, value in values.items() if value == median)
    rounding = float(f"0.5e{value_of(typical).as_tuple().exponent}")
    # Among few ranks, one of many numbers is often far out by chance.
    spreads = _SPREADS * (2 * columns) ** (1 / (core - 1))
    limit = max(spreads * max(spread, rounding), _LEAST_SHARE * abs(median))
    return {rank: value > median for rank, value in values.items() if abs(value - median) > limit}


def _dissenting(column: Mapping[int, str]) -> dict[int, bool]:
    """A count or a shape that nearly all ranks agree on is wrong on the others, however close."""
    usual, agreeing = Counter(column.values()).most_common(1)[0]
    if 4 * agreeing < 3 * len(column) or not usual.replace(",", "").isdecimal():
        return {}
    return {
        rank: value_of(field) > value_of(usual) for rank, field in column.items() if field != usual
    }
