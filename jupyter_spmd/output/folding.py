"""Folding texts that differ only in their numbers into one text with ranges."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from decimal import Decimal

from ..protocol.ranks import Ranks, ranks_by_value

# A dot between digits is a decimal point, except in versions and addresses such as 10.0.0.1.
_NUMBER = re.compile(
    r"""(
        \x1b\[[0-9;]*m                          # a colour code, whose digits are no number
      | (?:(?<![\w.)\]])[-+])?
        (?: (?<![0-9.])[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?(?![0-9])
          | (?<![0-9.])[0-9]+\.[0-9]+(?!\.?[0-9])
          | [0-9]+(?:\.(?=[\],)]))?             # tensors print whole floats as `3.`
        )
        (?:[eE][-+]?[0-9]{1,3}(?!\w))?
    )""",
    re.VERBOSE,
)
_ROUGH_NUMBER = re.compile(r"[0-9][0-9.,eE+-]*|nan|inf|NaN|Inf")


def outline(text: str) -> str:
    """`text` without its numbers or padding: equal for lines that one `print` wrote.

    It counts `nan` as a number, so a rank that printed one stays in step with the others.
    """
    return _ROUGH_NUMBER.sub("#", text).replace("-#", "#").replace(" ", "")


def fold(texts: Mapping[int, str]) -> list[tuple[Ranks, str]]:
    """One text for each set of ranks whose texts differ at most in finite numbers."""
    ranks_of = ranks_by_value(texts)
    if len(ranks_of) == 1:
        return [(frozenset(texts), *ranks_of)]  # type: ignore[list-item]
    groups: dict[Hashable, tuple[list[int], list[list[str]]]] = {}
    for text, ranks in ranks_of.items():
        pieces = _NUMBER.split(text)  # numbers are at the odd places
        colours = tuple(piece if piece[0] == "\x1b" else "" for piece in pieces[1::2])
        members, variants = groups.setdefault((tuple(pieces[::2]), colours), ([], []))
        members += ranks
        variants.append(pieces)
    return [
        (frozenset(members), "".join(map(_span, zip(*variants, strict=True))))
        for members, variants in groups.values()
    ]


def _span(pieces: tuple[str, ...]) -> str:
    distinct = set(pieces)
    if len(distinct) == 1:
        return pieces[0]
    ordered = sorted(distinct, key=lambda number: (Decimal(number.replace(",", "")), number))
    return f"{ordered[0]}…{ordered[-1]}"
