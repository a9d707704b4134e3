"""What the widget is sent: bounded whatever the ranks print, and enough to expand by itself."""

from __future__ import annotations

import base64
from collections.abc import Collection, Sequence
from typing import Any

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
) -> dict[str, Any]:
    log, room = [], _LOG_BYTES
    for row in reversed(rows):
        log.append(item := _row(row, len(transcript.logs)))
        if (room := room - len(repr(item))) < 0:
            break
    odd = odd_ranks([*rows, *odd_rows])
    tracebacks = transcript.tracebacks()
    return {
        "states": {s.value: format_ranks(r) for s, r in ranks_by_value(transcript.states).items()},
        "odd": format_ranks(odd),
        "oddities": [
            [format_ranks(row.ranks), segments(clip(row.marked, _ODD_LINE_BYTES))]
            for row in odd_rows
        ],
        "log": log[::-1],
        "earlier": len(log) < len(rows) or len(rows) >= _ROWS,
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
        "image": row.shown.digest if row.shown and _image(row.shown) else "",
    }
    if len(repr(item)) > _LOG_BYTES // 2:
        item |= {"text": _styled_excerpt(row.text), "variants": []}
    return item


def images_in(rows: Sequence[Row]) -> dict[str, str]:
    """The latest, as data URLs. Other displays show their text until the cell ends."""
    images, room = {}, _IMAGE_BYTES
    for shown in dict.fromkeys(row.shown for row in reversed(rows) if row.shown):
        if (mime := _image(shown)) and (room := room - len(shown.data[mime])) >= 0:
            data = shown.data[mime]
            encoded = base64.b64encode(data.encode()).decode() if "svg" in mime else data
            images[shown.digest] = f"data:{mime};base64,{encoded}"
    return images


def _image(shown: Shown) -> str:
    return next((mime for mime in _IMAGE_TYPES if isinstance(shown.data.get(mime), str)), "")


def usage_of(usage: Usage) -> dict[str, list[tuple[str, int, int]]]:
    kinds = {"memory": usage.memory, "gpu": usage.gpu_use, "gpuMemory": usage.gpu_memory}
    return {
        name: [(format_ranks(band.ranks), band.low, band.high) for band in bands]
        for name, bands in kinds.items()
        if bands
    }
