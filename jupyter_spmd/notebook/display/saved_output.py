"""A finished cell's output, as plain text, HTML and images that need no kernel or extension."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...output.abridging import abridge
from ...output.errors import REPORT_BYTES
from ...output.fields import NOT_FINITE
from ...output.rows import OMITTED, Row, label_of
from ...output.styling import ODD, mark
from ...output.transcript import Transcript
from ...output.wording import clip, saved_size
from ...protocol.ranks import Ranks, format_ranks, name_ranks
from . import html as markup
from .excerpts import odd_ranks, rank_texts

CELL_BYTES = 950_000  # in the notebook's file; the rest of a megabyte is for what is not counted
_RANK_TEXT_BYTES = 130_000
_SO_FAR_BYTES = 100_000
_NOTICE_BYTES = 5_000
_LEAST_TEXT_BYTES = 150_000  # that displays leave to the text, if it needs them
_SMALLEST_SECTION_BYTES = 4_000
_MOST_UNSCROLLED = 30  # lines of one rank
_MOST_DISPLAYS = 200  # each is two outputs, and thousands slow the page
_OUTPUT_BYTES = 1_000  # what a further output and its label cost in the file

Bundle = tuple[dict[str, Any], dict[str, Any]]  # data and metadata


class Output(NamedTuple):
    data: dict[str, Any]
    metadata: dict[str, Any]
    updatable: Row | None = None  # the display that it shows, if that can be updated


def static_outputs(
    transcript: Transcript,
    apart: Ranks | None = None,
    plots: bool = False,
    wanted: Collection[int] = (),
) -> list[Output]:
    """The merged log, split around any rich displays. Then each rank's own text, and the curves.

    With `apart`, the exact text of those ranks instead, one after the other. With `plots`, the
    curves are large and come first. The text of `wanted` ranks is never left out.
    """
    sections = [transcript.logs[r].rows(r) for r in sorted(apart)] if apart else [transcript.rows()]
    footer = _footer(transcript, [] if apart else sections[0], wanted)
    curves = _curves(transcript, plots)
    room = CELL_BYTES - sum(map(saved_size, footer.values()))
    room -= REPORT_BYTES * bool(transcript.failures or not transcript.ended)
    room -= sum(_display_bytes(output.data) for output in curves)
    sections, room = _limit_displays(list(filter(None, sections)), room)
    outputs: list[Output] = []
    lines: list[Row] = []
    for row in _limit_text(sections, room):
        if row.shown:
            lines += [] if row.is_widget else [Row(row.ranks, "")]  # its label
            outputs += [Output(*_log(lines, transcript))] if lines else []
            outputs.append(Output(*bundle_of(row), row if row.display_id else None))
            lines = []
        else:
            lines.append(row)
    if lines or footer:
        outputs.append(Output(*_log(lines, transcript)))
        for mime, text in footer.items():
            outputs[-1].data[mime] += text if lines else text.removeprefix("\n")
    return curves + outputs if plots else outputs + curves


def bundle_of(row: Row) -> Bundle:
    """Of a display. A widget is that of the row's first rank, with the text of all."""
    assert row.shown
    if not row.is_widget:
        return row.shown.data, row.shown.metadata
    label = f"[{min(row.ranks)} of {row.label[1:]}" if row.variants else row.label
    html = row.shown.data.get("text/html")
    return {"text/plain": row.text and str(row)} | (
        {"text/html": markup.beside(label, html)} if html else {}
    ), {}


def _curves(transcript: Transcript, is_large: bool) -> list[Output]:
    if not (charts := transcript.curves.charts()):
        return []
    from .picture import picture_of  # Pillow is slow to import

    return [Output(*picture_of(charts, is_large))]


def output_so_far(transcript: Transcript, rows: list[Row]) -> Bundle:
    """The latest rows and the errors of a cell that is still running."""
    errors = (
        Row(row.ranks, transcript.failures[min(row.ranks)].summary, odd=True)
        for row in transcript.tracebacks()
    )
    shown = _abridge([*(replace(row, shown=None) for row in rows), *errors], _SO_FAR_BYTES)
    data, metadata = _log(shown, transcript)
    note = f"This is the output so far. All of it: %spmd_output cell={transcript.cell}"
    note = "\n".join([*(text for _, text in transcript.origins()), note])
    data["text/plain"] += f"\n{note}"
    data["text/html"] += markup.pre(markup.muted(note))
    return data, metadata


def _log(rows: list[Row], transcript: Transcript) -> Bundle:
    html = markup.log(rows, len(transcript.logs))
    return {"text/plain": "\n".join(map(str, rows)), "text/html": html}, {}


def _footer(transcript: Transcript, rows: Sequence[Row], wanted: Collection[int]) -> dict[str, str]:
    origins = "\n".join(text for _, text in transcript.origins())
    notices = clip("\n".join(transcript.notices), _NOTICE_BYTES)
    html = origins and markup.pre(markup.alarming(origins))
    html += notices and markup.pre(f"<b>{markup.text(notices)}</b>")
    # Otherwise the log is the exact text of every rank that printed any.
    differ = any(row.variants for row in rows) or len({r.ranks for r in rows if not r.shown}) > 1
    if differ or wanted:
        html += _each_rank(transcript, odd_ranks(rows, len(transcript.logs)), wanted)
    text = "".join(f"\n{part}" for part in (origins, notices) if part)
    return {"text/plain": text, "text/html": html} if html else {}


def _each_rank(transcript: Transcript, odd: Ranks, wanted: Collection[int]) -> str:
    def block(text: str) -> str:
        marked = NOT_FINITE.sub(lambda match: mark(match[0], ODD), text)
        html = markup.pre(markup.text(marked or "(no output)"))
        return markup.scrolled(html) if text.count("\n") > _MOST_UNSCROLLED else html

    def size(text: str) -> int:
        return saved_size(markup.details("", block(text))) + 140

    items, unlisted = [], set(transcript.logs)
    for ranks, text in rank_texts(transcript, _RANK_TEXT_BYTES, odd, wanted, size):
        unlisted -= ranks
        summary, first = markup.titled(name_ranks(ranks), format_ranks(ranks)), min(ranks)
        if first in transcript.failures:
            summary += " " + markup.alarming(transcript.states[first].value)
        elif first in odd:
            summary += " " + markup.odd("differs")
        items.append(markup.details(summary, block(text), True))
    if unlisted:
        others = f"%spmd_output ranks=N shows the others: {label_of(frozenset(unlisted))}"
        items.append(markup.pre(markup.muted(others)))
    each = markup.details(markup.muted("Output of each rank"), "".join(items))
    return markup.only_where_it_folds(each)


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
