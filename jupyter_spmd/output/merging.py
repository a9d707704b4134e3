"""Merging the logs of many ranks into one, keeping each rank's order.

Which lines merge depends only on what each rank printed. Time only orders unrelated lines.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..protocol.ranks import Ranks, ranks_by_value
from .alignment import Aligned, Shape, Twins, align, shapes
from .folding import fold
from .outliers import Noise
from .ranklog import DISPLAY, Entry, Excerpt, RankLog
from .rows import OMITTED, Row, rank_set

_LAST_WORDS = 20


class Rescued(Aligned):
    """Entries from a part that is otherwise left out."""


def merge(logs: Mapping[int, RankLog]) -> list[Row]:
    groups = arrange({rank: log.excerpt() for rank, log in logs.items()})
    noise = Noise()
    return [row for group in groups for row in rows_of(group, noise)]


def arrange(
    excerpts: Mapping[int, Excerpt],
    busy: Ranks = frozenset(),
    shape_of: Callable[[Entry], Shape] | None = None,
) -> list[Aligned]:
    """Groups of entries that belong together. What was left out is one group, or two."""
    twins = _twins(excerpts, busy)
    excerpts = {rank: excerpts[rank] for rank in twins or excerpts}
    if not any(excerpt.gap for excerpt in excerpts.values()):
        logs = {rank: excerpt.before for rank, excerpt in excerpts.items()}
        return list(align(logs, shape_of or shapes(logs, twins=twins), twins))
    logs, rescued, missing = {}, {}, _missing(excerpts)
    for rank, excerpt in excerpts.items():
        entries = [*excerpt.before, *filter(None, [excerpt.gap]), *excerpt.after]
        # Ranks cut their logs at different lines. A row must not seem to be of only some of them.
        logs[rank] = [e for e in entries if e.occurrence not in missing.get(e.outline, ())]
        ragged = [e for e in entries if e.occurrence in missing.get(e.outline, ())]
        alarms = {entry.alarm(): entry for entry in [*excerpt.rescued, *ragged][::-1]}
        wanted = {entry for alarm, entry in alarms.items() if alarm}
        if rank not in busy:  # its last words, if it did not get as far as the others
            wanted.update(set(ragged[-1:]).intersection(entries[-_LAST_WORDS:]))
        rescued[rank] = sorted(wanted, key=lambda entry: entry.serial)
    groups = list(align(logs, shape_of or shapes(logs, twins=twins), twins))
    at = next(at for at, group in enumerate(groups) if is_gap(group))
    if middle := list(map(Rescued, align(rescued, shapes({}, by_occurrence=True), twins))):
        groups[at + 1 : at + 1] = *middle, groups[at]
    return groups


def _twins(excerpts: Mapping[int, Excerpt], busy: Ranks) -> Twins | None:
    """Ranks that share an excerpt are aligned as one. None if there are none."""
    sharers: dict[tuple[int, bool], list[int]] = {}
    for rank, excerpt in excerpts.items():
        sharers.setdefault((id(excerpt), rank in busy), []).append(rank)
    return {each[0]: each for each in sharers.values()} if len(sharers) < len(excerpts) else None


def _missing(excerpts: Mapping[int, Excerpt]) -> dict[str, range]:
    """For each outline, the occurrences that some rank printed and did not keep."""
    missing: dict[str, range] = {}
    for excerpt in excerpts.values():
        starts = {entry.outline: entry.occurrence + 1 for entry in excerpt.before if excerpt.gap}
        stops = {entry.outline: entry.occurrence for entry in reversed(excerpt.after)}
        for outline, count in excerpt.printed.items():
            if lost := range(starts.get(outline, 0), stops.get(outline, count)):
                known = missing.get(outline, lost)
                missing[outline] = range(min(lost.start, known.start), max(lost.stop, known.stop))
    return missing


def is_gap(group: Aligned) -> bool:
    return next(iter(group.values())).outline is OMITTED


def is_display(group: Aligned) -> bool:
    return next(iter(group.values())).outline is DISPLAY


def rows_of(group: Aligned, noise: Noise) -> list[Row]:
    if is_gap(group):
        return [Row(rank_set(group), OMITTED)]
    rows, pictures = [], {r: None if e.is_widget else e.shown for r, e in group.items()}
    for shown, ranks in ranks_by_value(pictures).items():
        if shown:
            rows.append(Row(rank_set(ranks), group[ranks[0]].text))
        else:
            shape = group[ranks[0]].outline
            folded = fold({rank: group[rank].text for rank in ranks}, noise.caution(shape))
            noise.note(shape, [row.ranks for row in folded[1:] if row.odd])
            rows += folded
    if is_display(group):
        shown_rows = (_as_display(row, group[min(row.ranks)]) for row in rows)
        rows = [row for row in shown_rows if row.text or row.shown]  # an update may empty one
    return [replace(row, rescued=True) for row in rows] if isinstance(group, Rescued) else rows


def _as_display(row: Row, first: Entry) -> Row:
    return replace(row, shown=first.shown, in_place=first.in_place, display_id=first.display_id)
