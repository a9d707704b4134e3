"""A finished cell's output, as plain text, HTML and images that need no kernel or extension."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...output.abridging import abridge
from ...output.errors import REPORT_BYTES
from ...output.rows import OMITTED, Row, label_of
from ...output.transcript import Transcript
from ...output.wording import clip, saved_size
from ...protocol.ranks import Ranks, name_ranks
from . import html as markup
from .excerpts import odd_ranks, rank_texts

CELL_BYTES = 950_000  # in the notebook's file; the rest of a megabyte is for what is not counted
_RANK_TEXT_BYTES = 130_000
_SO_FAR_BYTES = 100_000
_NOTICE_BYTES = 5_000
_LEAST_TEXT_BYTES = 150_000  # that displays leave to the text, if it needs them
_SMALLEST_SECTION_BYTES = 4_000
_MOST_DISPLAYS = 200  # each is two outputs, and thousands slow the page
_OUTPUT_BYTES = 1_000  # what a further output and its label cost in the file

Bundle = tuple[dict[str, Any], dict[str, Any]]  # data and metadata


def static_outputs(transcript: Transcript, apart: Ranks | None = None) -> list[Bundle]:
    """The merged log, split around any rich displays, and under it each rank's own text.

    With `apart`, the exact text of those ranks instead, one after the other.
    """
    sections = [transcript.logs[r].rows(r) for r in sorted(apart)] if apart else [transcript.rows()]
    footer = _footer(transcript, [] if apart else sections[0])
    room = CELL_BYTES - sum(map(saved_size, footer.values()))
    room -= REPORT_BYTES * bool(transcript.failures or not transcript.ended)
    sections, room = _limit_displays(list(filter(None, sections)), room)
    outputs: list[Bundle] = []
    lines: list[Row] = []
    for row in _limit_text(sections, room):
        if row.shown:
            label = Row(row.ranks, "")
            outputs += [_log([*lines, label], transcript), (row.shown.data, row.shown.metadata)]
            lines = []
        else:
            lines.append(row)
    if lines or footer:
        outputs.append(_log(lines, transcript))
        for mime, text in footer.items():
            outputs[-1][0][mime] += text
    return outputs


def output_so_far(transcript: Transcript, rows: list[Row]) -> Bundle:
    """The latest rows and the errors of a cell that is still running."""
    errors = (
        Row(row.ranks, transcript.failures[min(row.ranks)].summary, odd=True)
        for row in transcript.tracebacks()
    )
    shown = _abridge([*(replace(row, shown=None) for row in rows), *errors], _SO_FAR_BYTES)
    data, metadata = _log(shown, transcript)
    note = f"This is the output so far. All of it: %spmd_output cell={transcript.cell}"
    data["text/plain"] += f"\n{note}"
    data["text/html"] += markup.pre(markup.muted(note))
    return data, metadata


def _log(rows: list[Row], transcript: Transcript) -> Bundle:
    html = markup.log(rows, len(transcript.logs))
    return {"text/plain": "\n".join(map(str, rows)), "text/html": html}, {}


def _footer(transcript: Transcript, rows: Sequence[Row]) -> dict[str, str]:
    notices = clip("\n".join(transcript.notices), _NOTICE_BYTES)
    html = notices and markup.pre(f"<b>{markup.text(notices)}</b>")
    # Otherwise the log is the exact text of every rank that printed any.
    if any(row.variants for row in rows) or len({row.ranks for row in rows if not row.shown}) > 1:
        html += _each_rank(transcript, odd_ranks(rows))
    return {"text/plain": notices and f"\n{notices}", "text/html": html} if html else {}


def _each_rank(transcript: Transcript, odd: Ranks) -> str:
    def size(text: str) -> int:
        return saved_size(markup.details("", markup.pre(markup.text(text)))) + 100

    items, unlisted = [], set(transcript.logs)
    for ranks, text in rank_texts(transcript, _RANK_TEXT_BYTES, odd, size=size):
        unlisted -= ranks
        summary, first = name_ranks(ranks), min(ranks)
        if first in transcript.failures:
            summary += " " + markup.alarming(transcript.states[first].value)
        elif first in odd:
            summary += " " + markup.odd("differs")
        items.append(markup.details(summary, markup.pre(markup.text(text or "(no output)")), True))
    if unlisted:
        others = f"%spmd_output ranks=N shows the others: {label_of(frozenset(unlisted))}"
        items.append(markup.pre(markup.muted(others)))
    return markup.details(markup.muted("Output of each rank"), "".join(items))


def _limit_displays(sections: list[list[Row]], room: int) -> tuple[list[list[Row]], int]:
    """Keeps the last display, however large, and what else fits from the start and the end.

    Returns the room that is left for text.
    """
    displays = [row for rows in sections for row in rows if row.shown]
    if not displays:
        return sections, room
    for_text = _SMALLEST_SECTION_BYTES * len(sections)
    for row in (row for rows in sections for row in rows):
        if (for_text := for_text + _text_bytes(row)) > _LEAST_TEXT_BYTES:
            break
    for_text = min(for_text + _OUTPUT_BYTES * len(displays), _LEAST_TEXT_BYTES)
    kept: set[int] = set()
    from_both_ends = (r for pair in zip(displays[::-1], displays, strict=True) for r in pair)
    for row in from_both_ends:
        if id(row) not in kept and row.shown and row.shown.data:
            cost = _display_bytes(row.shown.data) + _display_bytes(row.shown.metadata)
            if kept and (cost > room - for_text or len(kept) == _MOST_DISPLAYS):
                break
            kept.add(id(row))
            room -= cost + _OUTPUT_BYTES
    sections = [
        [_left_out(row) if row.shown and id(row) not in kept else row for row in rows]
        for rows in sections
    ]
    return sections, max(room, for_text)


def _left_out(row: Row) -> Row:
    what = row.text.partition("\n")[0][:60] or "A display"
    hint = f"left out; `%spmd_output ranks={min(row.ranks)}` shows it"
    return replace(row, text=f"{what} … {hint} …", shown=None)


def _limit_text(sections: list[list[Row]], room: int) -> list[Row]:
    most = max(1, room // _SMALLEST_SECTION_BYTES)
    share = room // max(1, min(len(sections), most)) - 2 * _OUTPUT_BYTES
    kept = [row for rows in sections[:most] for row in _abridge(rows, share)]
    if rest := frozenset().union(*(rows[0].ranks for rows in sections[most:])):
        kept.append(Row(rest, OMITTED))
    return kept


def _abridge(rows: list[Row], share: int) -> list[Row]:
    kept = abridge(rows, share, _text_bytes)
    if kept and _text_bytes(last := kept[-1]) > share // 2 and sum(map(_text_bytes, kept)) > share:
        kept[-1] = Row(last.ranks, clip(last.text, share // 80))  # the last is kept at any size
    return kept


def _text_bytes(row: Row) -> int:
    return 0 if row.shown else saved_size(str(row)) + saved_size(markup.row(row))


def _display_bytes(bundle: dict[str, Any]) -> int:
    return sum(
        saved_size(value if isinstance(value, str) else json.dumps(value, indent=1)) + len(mime)
        for mime, value in bundle.items()
    )
