"""A line of the merged log."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from ..protocol.events import WIDGET_ID
from ..protocol.ranks import Ranks, format_ranks
from .displays import Shown
from .fields import NOT_FINITE, outline

OMITTED = "… lines left out here; %spmd_output shows them all …"
_SHORT_LABEL_CHARS = 24
_LONGEST_LABEL_CHARS = 60
_ERROR_WORDS = (
    *("error", "warn", "exception", "traceback", "critical", "fatal", "failed"),
    *("out of memory", "timed out", "timeout"),
)
# As torch's C++ marks them. A search that starts with one fixed character is much quicker.
_GLOG = re.compile(r":(?<=[EWF][01][0-9][0-3][0-9] [0-9]{2}:)")


@dataclass(frozen=True, slots=True)
class Row:
    ranks: Ranks
    text: str
    shown: Shown | None = None
    marked: str = ""  # the text with its ranges and odd values marked, if it has any
    odd: bool = False  # these ranks are far from the others, or have a nan or an inf
    variants: tuple[tuple[str, str], ...] = ()  # some of the exact lines in its ranges, labelled
    rescued: bool = False  # from a part that was left out
    in_place: bool = False  # a display that is being updated or redrawn
    display_id: str = ""  # as the first of its ranks has it

    @property
    def label(self) -> str:
        return label_of(self.ranks)

    @property
    def is_widget(self) -> bool:
        return self.display_id.startswith(WIDGET_ID)

    @property
    def is_gap(self) -> bool:
        return self.text is OMITTED

    def __str__(self) -> str:
        return "\n".join(f"{self.label} {line}" for line in self.text.split("\n"))


@lru_cache(256)
def label_of(ranks: Ranks) -> str:
    """`[0-2,6]`, or for scattered ranks among many, the shortest readable spelling."""
    text = format_ranks(ranks)
    if len(text) > _SHORT_LABEL_CHARS:
        ordered = sorted(ranks)
        first, last = ordered[0], ordered[-1]
        spellings = [text, f"{first}-{last} but {format_ranks(set(range(first, last)) - ranks)}"]
        if len({b - a for a, b in pairwise(ordered)}) == 1:
            spellings.append(f"{first},{ordered[1]},…,{last}")
        if len(shortest := min(spellings, key=len)) <= _LONGEST_LABEL_CHARS:
            return f"[{shortest}]"
        text = f"{text[:_SHORT_LABEL_CHARS].rpartition(',')[0]},… ({len(ranks):,} ranks)"
    return f"[{text}]"


def rank_set(ranks: Iterable[int]) -> Ranks:
    """Most rows have the same ranks, and a set of thousands is large."""
    return _shared(frozenset(ranks))


@lru_cache(64)
def _shared(ranks: Ranks) -> Ranks:
    return ranks


def may_alarm(text: str) -> bool:
    """A quick test, for a great deal of text."""
    lower = text.lower()
    words = any(map(lower.__contains__, (*_ERROR_WORDS, "nan")))
    return words or "inf" in lower.replace("info", "") or bool(_GLOG.search(text))


def alarm_in(text: str) -> Hashable:
    """If a line reports an error, a warning or a nan: a value that its repetitions share."""
    if not may_alarm(text):
        return None
    lost = NOT_FINITE.findall(text)
    named = any(map(text.lower().__contains__, _ERROR_WORDS)) or _GLOG.search(text)
    return (outline(text), *lost) if lost or named else None


def alarm_of(row: Row) -> Hashable:
    """What a row is worth keeping for, where its neighbours are left out."""
    if row.shown:
        return row.shown, row.ranks
    alarm = alarm_in(row.text) or ((row.odd or row.rescued or row.in_place) and outline(row.text))
    return alarm and (alarm, row.ranks)
