"""What the widget is sent: bounded whatever the ranks print, and enough to expand by itself."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ...output.curves import Chart
from ...output.displays import Shown
from ...output.rows import Row
from ...output.styling import segments
from ...output.transcript import Transcript
from ...output.wording import clip, without_colour
from ...protocol.ranks import Ranks, format_ranks, ranks_by_value
from ...protocol.usage import Usage
from .excerpts import odd_ranks, rank_texts

_ROWS = 300
_LOG_BYTES = 80_000
_BOARD_BYTES = 20_000
_RANK_TEXT_BYTES = 60_000
_ODD_ROWS = 20
_ODD_LINE_BYTES = 1_000
_TRACEBACKS = 4
_TRACEBACK_BYTES = 8_000
_NOTE_BYTES = 4_000
_IMAGE_BYTES = 2_000_000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")


def latest_rows(transcript: Transcript, apart: Ranks | None) -> list[Row]:
    if not apart:
        return transcript.rows(last=_ROWS)
    ranks = [rank for rank in sorted(apart) if transcript.logs[rank].size][:_ROWS]
    return [row for r in ranks for row in transcript.logs[r].rows(r)[-(_ROWS // len(ranks)) :]]


def rows_in_place(
    transcript: Transcript, apart: Ranks | None, wanted: Collection[int]
) -> tuple[list[Row], list[Row]]:
    """Those for the widget's board, and the rich ones of the rank in view, for Jupyter."""

    def is_rich(row: Row) -> bool:
        return bool(row.shown and row.shown.data and not image_type(row.shown))

    rows = transcript.rows_in_place(apart)
    in_view = [*wanted, *sorted(min(row.ranks) for row in rows if is_rich(row))][:1]
    rich = list(filter(is_rich, transcript.rows_in_place(frozenset(in_view)))) if in_view else []
    alike = (row for row in rows if is_rich(row) and not row.variants)
    rendered = {id(row) for row in alike if not row.ranks.isdisjoint(in_view)}
    return [row for row in rows if id(row) not in rendered], rich


def first_odd_rows(rows: Sequence[Row]) -> list[Row]:
    """The first in which each rank stood out. A bar's is left out, since it is redrawn."""
    kept, seen = list[Row](), set[int]()
    for row in rows:
        if row.odd and "%|" not in row.text and not row.ranks <= seen and len(kept) < _ODD_ROWS:
            kept.append(row)
            seen |= row.ranks
    return kept


def snapshot_of(
    transcript: Transcript,
    rows: Sequence[Row],
    hint: str,
    wanted: Collection[int],
    odd_rows: Sequence[Row] = (),
    board: Sequence[Row] = (),
) -> dict[str, Any]:
    streaming = [row for row in rows if not row.in_place]
    log = _fitting(reversed(streaming), len(transcript.logs), _LOG_BYTES)
    odd = odd_ranks([*rows, *odd_rows], len(transcript.logs))
    tracebacks = transcript.tracebacks()
    return {
        "states": {s.value: format_ranks(r) for s, r in ranks_by_value(transcript.states).items()},
        "odd": format_ranks(odd),
        "oddities": [
            [format_ranks(row.ranks), segments(clip(row.marked, _ODD_LINE_BYTES))]
            for row in odd_rows
        ],
        "log": log[::-1],
        "board": _fitting(board, len(transcript.logs), _BOARD_BYTES),
        "origins": transcript.origins(),
        "earlier": len(log) < len(streaming) or len(rows) >= _ROWS,
        "tracebacks": [
            [row.label, transcript.failures[min(row.ranks)].summary, _styled_excerpt(row.text)]
            for row in tracebacks[:_TRACEBACKS]
        ],
        "texts": [
            [format_ranks(ranks), text]
            for ranks, text in rank_texts(transcript, _RANK_TEXT_BYTES, odd, wanted)
        ],
        "notes": [
            clip(without_colour(note), _NOTE_BYTES)
            for note in (*map(str, transcript.waits()[:_TRACEBACKS]), *transcript.notices, hint)
            if note
        ],
    }


def _fitting(rows: Iterable[Row], world: int, room: int) -> list[dict[str, Any]]:
    items = []
    for row in rows:
        items.append(item := _row(row, world))
        if (room := room - len(repr(item))) < 0:
            break
    return items


def curves_of(charts: Sequence[Chart]) -> dict[str, Any]:
    return {"charts": list(map(_chart, charts))}


def _chart(chart: Chart) -> dict[str, Any]:
    band, origin = chart.band, chart.origin
    return {
        "name": chart.name,
        "axis": chart.axis,
        "steps": band.steps,
        "low": band.low,
        "middle": band.middle,
        "high": band.high,
        "odd": list(band.odd.items()),
        "isLog": band.is_log,
        "lost": origin and {"at": origin.at, "words": origin.label},
    }


def _styled_excerpt(text: str) -> list[tuple[str, str]]:
    return segments(clip(text, _TRACEBACK_BYTES))


def _row(row: Row, world: int) -> dict[str, Any]:
    kind = "gap" if row.is_gap else "odd" if row.odd else "all" if len(row.ranks) == world else ""
    item = {
        "label": row.label,
        "first": min(row.ranks),
        "text": segments(row.marked or row.text),
        "kind": kind,
        "variants": [(label, without_colour(text)) for label, text in row.variants],
        "image": row.shown.digest if row.shown and image_type(row.shown) else "",
    }
    if item["image"]:
        item["ranks"] = format_ranks(row.ranks)
    if len(repr(item)) > _LOG_BYTES // 2:
        item |= {"text": _styled_excerpt(row.text), "variants": []}
    return item


def images_in(rows: Sequence[Row]) -> dict[str, str]:
    """As data URLs. The first rows go first, if not all fit."""
    images, room = {}, _IMAGE_BYTES
    for shown in dict.fromkeys(row.shown for row in rows if row.shown):
        if (mime := image_type(shown)) and (room := room - len(shown.data[mime])) >= 0:
            data = shown.data[mime]
            encoded = base64.b64encode(data.encode()).decode() if "svg" in mime else data
            images[shown.digest] = f"data:{mime};base64,{encoded}"
    return images


def image_type(shown: Shown) -> str:
    return next((mime for mime in _IMAGE_TYPES if isinstance(shown.data.get(mime), str)), "")


def usage_of(usage: Usage) -> dict[str, list[tuple[str, int, int]]]:
    kinds = {"memory": usage.memory, "gpu": usage.gpu_use, "gpuMemory": usage.gpu_memory}
    return {
        name: [(format_ranks(band.ranks), band.low, band.high) for band in bands]
        for name, bands in kinds.items()
        if bands
    }
