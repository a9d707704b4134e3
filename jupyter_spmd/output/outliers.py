"""Finding the ranks whose numbers in one line are far from the others'."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol.ranks import Ranks
from .fields import Kind, kind_of, value_of
from .wording import without_colour

FEWEST_RANKS = 4  # among fewer, nobody can say which is the odd one
SPREADS = 8  # a far value is this many times further from the median than three in four are
LEAST_SHARE = 0.25  # and differs from the median by this much of it
_EXACT_DIGITS = 5  # ranks do not agree on so many by chance
_FEW_SETS = 2
_LINES_PER_ODD_ONE = 50
_MOST_CAUTION = 6
_IDENTIFIER = re.compile(
    r"(?:[a-z.]|(?<![a-z/])(?<!per.)(?:[ptu]?id|port|rank|cuda|gpu|device|node|seed|thread|process)\W{0,3})$",
    re.IGNORECASE,
)
_UNIT = re.compile(r" ?(?:%|[mµun]?s\b|sec|min|[kKMGT]i?B|\w*/s)")
_BAR_RATE = re.compile(r"(?:it/s|s/it)[],]")  # of the last few items only

Reasons = tuple[
    tuple[int, bool], ...
]  # the places of a rank's odd fields, and whether each is high


class _GroupCounters(NamedTuple):
    lines: int = 0
    odd_lines: int = 0
    sets: frozenset[int] = frozenset()  # hashes of the first few sets of odd ranks


@dataclass
class Noise:
    """Kinds of line in which now one rank and now another stands out, which is no news."""

    _per_group: dict[str, _GroupCounters] = field(default_factory=dict)

    def note(self, outline: str, odd: Sequence[Ranks]) -> None:
        if odd or outline in self._per_group:
            lines, odd_lines, sets = self._per_group.get(outline, _GroupCounters())
            if len(sets) <= _FEW_SETS:
                sets = sets.union(map(hash, odd))
            self._per_group[outline] = _GroupCounters(lines + 1, odd_lines + bool(odd), sets)

    def caution(self, outline: str) -> int:
        lines, odd_lines, sets = self._per_group.get(outline, _GroupCounters())
        excess = odd_lines - _FEW_SETS - lines // _LINES_PER_ODD_ONE
        return max(0, min(excess, _MOST_CAUTION)) if len(sets) > _FEW_SETS else 0

    def copy(self) -> Noise:
        return Noise(self._per_group.copy())


def find_outliers(
    pieces: Mapping[int, Sequence[str]], varying: Sequence[int], caution: int
) -> dict[int, Reasons]:
    """`pieces` is each rank's line, split, and `varying` the places of the fields that differ."""
    if len(pieces) < FEWEST_RANKS:
        return {}
    sample = next(iter(pieces.values()))
    columns = {
        place: column
        for place in varying
        if _is_measured(sample, place)
        and not _follows_the_rank(column := {rank: line[place] for rank, line in pieces.items()})
    }
    odd = {place: _far(column, len(columns), caution) for place, column in columns.items()}
    if not caution and not any(_UNIT.match(sample[place + 1]) for place in columns):
        dissent = {place: _dissenting(column) for place, column in columns.items()}
        if all(dissent.values()) and len(set(map(frozenset, dissent.values()))) == 1:
            odd = dissent
    reasons: dict[int, Reasons] = {}
    for place, ranks in odd.items():
        for rank, high in ranks.items():
            if not (high and _is_progress(sample, place)):  # being ahead is no fault
                reasons[rank] = (*reasons.get(rank, ()), (place, high))
    return reasons if 2 * len(reasons) < len(pieces) else {}


def _is_measured(line: Sequence[str], place: int) -> bool:
    before = line[place - 1]
    # torch's log lines have the pid right after the time.
    after_a_clock = place > 1 and before == " " and kind_of(line[place - 2]) is Kind.CLOCK
    named = _IDENTIFIER.search(without_colour("".join(line[max(0, place - 3) : place]))[-20:])
    jumpy = _BAR_RATE.match(line[place + 1])
    return kind_of(line[place]) is Kind.NUMBER and not (after_a_clock or named or jumpy)


def _is_progress(line: Sequence[str], place: int) -> bool:
    """A bar's percentage or count."""
    neighbours = (line[at] for at in (place - 2, place + 2) if 0 < at < len(line))
    return Kind.BAR in map(kind_of, neighbours)


def _follows_the_rank(column: Mapping[int, str]) -> bool:
    return all(text == str(rank) for rank, text in column.items())


def _far(column: Mapping[int, str], columns: int, caution: int) -> dict[int, bool]:
    values = {rank: float(text.replace(",", "")) for rank, text in column.items()}
    ordered = sorted(values.values())
    if not math.isfinite(ordered[-1] - ordered[0]):
        return {}
    median, core = ordered[len(ordered) // 2], math.ceil(len(ordered) * 3 / 4)
    spread = sorted(abs(value - median) for value in ordered)[core - 1]
    typical = next(column[rank] for rank, value in values.items() if value == median)
    rounding = float(f"0.5e{value_of(typical).as_tuple().exponent}")
    # Among few ranks, one of many numbers is often far out by chance.
    spreads = SPREADS * 1.5**caution * (2 * columns) ** (1 / (core - 1))
    limit = max(spreads * max(spread, rounding), LEAST_SHARE * abs(median))
    return {rank: value > median for rank, value in values.items() if abs(value - median) > limit}


def _dissenting(column: Mapping[int, str]) -> dict[int, bool]:
    """A shape or a checksum that nearly all ranks agree on is wrong on the rest, however close."""
    usual, agreeing = Counter(column.values()).most_common(1)[0]
    digits = len(value_of(usual).normalize().as_tuple().digits)
    exact = usual.replace(",", "").isdecimal() or digits >= _EXACT_DIGITS
    if 4 * agreeing < 3 * len(column) or not exact:
        return {}
    return {
        rank: value_of(text) > value_of(usual) for rank, text in column.items() if text != usual
    }
