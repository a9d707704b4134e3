"""Finding the step and the named numbers in a line, such as `step 40 loss=0.31 lr=3e-4`.

A line is read with each of its digits made 0. Lines that one `print` wrote then differ in only a
few ways, and each way is worked out once.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from .screen import BAR_TIMES

UNCOUNTED = "print"  # the axis of lines with no step, which are counted as they come

_LONGEST_LINE = 2_000
_LONGEST_STEP = 18
_NUMBER = r"(?:0{1,3}(?:,000)+|0+)(?:\.0*)?(?:[eE][-+]?0+)?|(?i:nan|inf)\b"
_PAIR = re.compile(
    rf"""(?<![\w./-])(?:(?P<first>[A-Za-z][a-z]*)\ )?(?P<name>[A-Za-z][\w/.@-]{{0,60}})
    (?:\ \([a-z/]{{1,9}}\))?['"]?(?:\ {{0,9}}(?P<sign>[=:])\ {{0,20}}|\ {{1,20}})['"]?
    (?:tensor\(|np\.float0+\()?(?P<bracket>\[\ {{0,9}})?(?P<value>[-+]?(?:{_NUMBER}))
    (?(bracket)(?=[]/]))(?![0.:-]?0|x)""",
    re.VERBOSE,
)
# All that tqdm writes between a bar's description and its postfix.
_BAR = re.compile(rf"(?:0+%\|[^|]*\| *(?P<of>0+)/0+|(?<![\w.])(?P<count>0+)[a-z]+) {BAR_TIMES}")
_COUNTERS = {  # the better an axis, the earlier
    "step": r"(?:(?:global|train|training|optimizer)[_/])?steps?|updates?",
    "iteration": r"iter(?:ation)?s?|it|i",
    "batch": r"batch(?:_idx)?",
    "epoch": r"epoch|ep",
}
_PHASE = re.compile(r"\b(?:train|val|valid|validation|eval|test)\b", re.IGNORECASE)
_NO_MEASURE = re.compile(r"(?:\w*_)?(?:rank|pid|id|port|device|cuda|gpu|node|seed|line|size)|v_num")
_FILLER = re.compile(
    r"a|an|and|any|at|by|for|from|has|in|is|no|not|of|on|or|per|the|to|was|with|m?s|secs?"
)


class Value(NamedTuple):
    prefix: str
    name: slice
    number: slice


class Layout(NamedTuple):
    """Where things are in a line."""

    axis: str
    counters: dict[str, slice]  # with the axis among them, unless that is `UNCOUNTED`
    values: tuple[Value, ...]

    def place(self, line: str) -> str:
        """`epoch 2, step 60`, or nothing."""
        names = (name for name in dict.fromkeys(("epoch", self.axis)) if name in self.counters)
        return ", ".join(f"{name} {line[self.counters[name]]}" for name in names)


@lru_cache(4096)
def _layout(mask: str) -> Layout:
    counters: dict[str, slice] = {}
    if bar := _BAR.search(mask):
        mask = mask[: bar.start()].ljust(bar.end(), "|") + mask[bar.end() :]
    pairs = []
    for pair in _PAIR.finditer(mask):
        if counter := _counter(pair):
            counters.setdefault(counter, slice(*pair.span("value")))
        else:
            pairs.append(pair)
    if bar:
        counters.setdefault("step", slice(*bar.span("of" if bar["of"] else "count")))
    axis = next((name for name in _COUNTERS if name in counters), UNCOUNTED)
    phases = (word for word in _PHASE.finditer(mask) if not _is_within(word, pairs))
    phase = next((f"{word[0].lower()} " for word in phases), "")
    # In a line with no step, a whole number is more likely a size or an index.
    measures = (pair for pair in pairs if (counters and pair["sign"]) or _is_fraction(pair))
    return Layout(axis, counters, tuple(filter(None, (_value(pair, phase) for pair in measures))))


def layout_of(mask: str) -> Layout:
    return _layout(mask if len(mask) <= _LONGEST_LINE else "")


def _counter(pair: re.Match[str]) -> str:
    if pair["first"] == "per" or not re.fullmatch(rf"[0,.]{{1,{_LONGEST_STEP}}}", pair["value"]):
        return ""
    name = pair["name"].lower()
    found = next((axis for axis, names in _COUNTERS.items() if re.fullmatch(names, name)), "")
    return found if found == "epoch" or "." not in pair["value"].rstrip(".") else ""


def _is_fraction(pair: re.Match[str]) -> bool:
    return not re.fullmatch(r"[-+0,]+\.?", pair["value"])


def _is_within(word: re.Match[str], pairs: list[re.Match[str]]) -> bool:
    return any(pair.start() <= word.start() < pair.end() for pair in pairs)


def _value(pair: re.Match[str], phase: str) -> Value | None:
    first, name = pair["first"] or "", pair["name"].lower()
    has_first = bool(first) and not _FILLER.fullmatch(first.lower())
    if has_first and name in ("is", "was"):
        return Value(phase, slice(*pair.span("first")), slice(*pair.span("value")))
    if _NO_MEASURE.fullmatch(name) or (_FILLER.fullmatch(name) and not pair["sign"]):
        return None
    start = pair.start("first" if has_first else "name")
    return Value(phase, slice(start, pair.end("name")), slice(*pair.span("value")))
