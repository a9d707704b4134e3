"""Folding texts that differ only in their numbers into one text with ranges."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from ..protocol.ranks import ranks_by_value
from .fields import NOT_FINITE, Kind, kind_of, span, split
from .outliers import Reasons, find_outliers
from .rows import Row, label_of, rank_set
from .styling import ODD, RANGE, mark

_MOST_VARIANTS = 16
_MOST_LISTED = 4  # tensors that get a row each
_TABLE_ROW = re.compile(r"(?=.*\S  +\S) *\S+(?: +[-+]?[0-9][0-9.,e+-]*){2,} *")

Lines = Mapping[int, Sequence[str]]  # each rank's line, split into its fields and what is between


def fold(texts: Mapping[int, str], caution: int | None = 0) -> list[Row]:
    """A row for each set of ranks whose texts differ at most in finite numbers.

    Ranks that are far from the others get rows of their own, which come last: the more `caution`,
    the further they have to be. With None, none do.
    """
    ranks_of = ranks_by_value(texts)
    if len(ranks_of) == 1:
        return [_row({rank: (text,) for rank, text in texts.items()}, {}, ())]
    alike: dict[Hashable, dict[int, Sequence[str]]] = {}
    for text, ranks in ranks_of.items():
        pieces = split(text)
        # Padding comes and goes with a number's width and sign.
        between = tuple(map(str.strip, pieces[::2])) if len(pieces) > 1 else _squeezed(text)
        alike.setdefault(between, {}).update(dict.fromkeys(ranks, pieces))
    rows = [row for lines in alike.values() for row in _fold_alike(lines, caution)]
    return sorted(rows, key=lambda row: (row.odd, min(row.ranks)))


def _squeezed(heading: str) -> str:
    return re.sub(" +", " ", heading)


def _fold_alike(lines: Lines, caution: int | None) -> Iterator[Row]:
    varying = _varying(lines)
    for place, fields in varying.items():
        if len(kinds := set(map(kind_of, fields))) > 1 or kinds == {Kind.COLOUR}:
            apart = {rank: _kind_or_colour(line[place]) for rank, line in lines.items()}
            for ranks in ranks_by_value(apart).values():
                yield from _fold_alike({rank: lines[rank] for rank in ranks}, caution)
            return
    if caution is None:
        yield _row(lines, varying, ())
    elif not (odd := find_outliers(lines, list(varying), caution)):
        yield from _rows(lines, varying, ())
    else:
        for reasons, ranks in ranks_by_value({rank: odd.get(rank, ()) for rank in lines}).items():
            part = {rank: lines[rank] for rank in ranks}
            yield from _rows(part, _varying(part), reasons)


def _rows(lines: Lines, varying: Mapping[int, set[str]], reasons: Reasons) -> list[Row]:
    """In a tensor or a table, ranges would give rows that no rank has, and break the columns."""
    first = min(lines)
    text = "".join(lines[first])
    is_table = bool(varying) and bool(_TABLE_ROW.fullmatch(text))
    if not (is_table or _has_varying_items(lines[first], varying)):
        return [_row(lines, varying, reasons)]
    ranks_of = ranks_by_value({rank: tuple(line) for rank, line in lines.items()})
    is_whole = not (is_table or text.startswith(" ")) and text.count("[") == text.count("]")
    if is_whole and len(ranks_of) <= _MOST_LISTED:
        return [_row(dict.fromkeys(ranks, line), {}, reasons) for line, ranks in ranks_of.items()]
    row, note = _row(dict.fromkeys(lines, lines[first]), {}, reasons), f"  (rank {first}'s)"
    marked = (row.marked or text) + mark(note, RANGE)
    return [replace(row, text=text + note, marked=marked, variants=_variants(lines, varying))]


def _has_varying_items(line: Sequence[str], varying: Mapping[int, set[str]]) -> bool:
    """Whether two numbers that differ between ranks stand side by side in a list."""
    return any(
        place + 2 in varying and line[place + 1].strip() == "," and _is_in_list(line, place)
        for place in varying
    )


def _is_in_list(line: Sequence[str], place: int) -> bool:
    before = "".join(line[:place])
    is_item = before.rstrip()[-1:] in "[,"
    return is_item and (before.count("[") > before.count("]") or before.startswith("  "))


def _kind_or_colour(field: str) -> Hashable:
    return field if (kind := kind_of(field)) is Kind.COLOUR else kind


def _varying(lines: Lines) -> dict[int, set[str]]:
    columns = map(set, islice(zip(*lines.values(), strict=True), 1, None, 2))
    return {2 * at + 1: column for at, column in enumerate(columns) if len(column) > 1}


def _row(lines: Lines, varying: Mapping[int, set[str]], reasons: Reasons) -> Row:
    pieces = list(lines[min(lines)])
    marked = pieces.copy()
    for place, fields in varying.items():
        pieces[place] = span(fields)
        is_number = kind_of(next(iter(fields))) is Kind.NUMBER
        marked[place] = mark(pieces[place], RANGE) if is_number else pieces[place]
    for place, _ in reasons:
        marked[place] = mark(pieces[place], ODD)
    text = "".join(pieces)
    highlighted, lost = NOT_FINITE.subn(lambda match: mark(match[0], ODD), "".join(marked))
    return Row(
        rank_set(lines),
        text,
        marked=highlighted if highlighted != text else "",
        odd=bool(reasons or lost),
        variants=_variants(lines, varying) if varying else (),
    )


def _variants(lines: Lines, varying: Mapping[int, set[str]]) -> tuple[tuple[str, str], ...]:
    """Of many, those with the ends of the ranges and those of the first ranks."""
    ranks_of = ranks_by_value({rank: "".join(line) for rank, line in lines.items()})
    texts = list(ranks_of)
    if len(texts) > _MOST_VARIANTS:
        ends = [
            "".join(next(line for line in lines.values() if line[place] == end))
            for place, fields in varying.items()
            if kind_of(next(iter(fields))) is Kind.NUMBER
            for end in span(fields).split("…")
        ]
        kept = set(islice(dict.fromkeys(ends + texts), _MOST_VARIANTS))
        texts = [text for text in texts if text in kept]
    return tuple((label_of(frozenset(ranks_of[text])), text) for text in texts)
