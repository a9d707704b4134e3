"""A finished cell's output, as plain text and HTML that need no kernel or extension."""

from __future__ import annotations

from html import escape
from typing import Any

from ..output.merging import Row
from ..output.ranklog import OMITTED
from ..output.transcript import Transcript
from ..output.wording import without_colour
from ..protocol.ranks import name_ranks
from .excerpts import rank_texts

_LOG_BYTES = 600_000  # text and HTML together
_RANK_TEXT_CHARS = 150_000
_ROW_MARKUP_BYTES = 60
# Inline, because Jupyter strips style sheets from notebooks that are not trusted.
_PRE = '<pre style="margin:0;white-space:pre-wrap">'
_LABEL = '<span style="color:#7a8ca0">'

Bundle = tuple[dict[str, Any], dict[str, Any]]  # data and metadata


def static_outputs(transcript: Transcript) -> list[Bundle]:
    """The merged log, split around any rich displays, and under it each rank's own text."""
    rows = _within_budget(transcript.rows())
    outputs: list[Bundle] = []
    lines: list[Row] = []
    for row in rows:
        if row.rich:
            outputs += [_log([*lines, Row(row.ranks, "")]), (row.rich.data, row.rich.metadata)]
            lines = []
        else:
            lines.append(row)
    footer = _footer(transcript, any(row.rich is None for row in rows))
    if lines or footer:
        outputs.append(_log(lines))
        for mime, text in footer.items():
            outputs[-1][0][mime] += text
    return outputs


def _log(rows: list[Row]) -> Bundle:
    lines = (
        f"{_LABEL}{row.label}</span> {_text(line)}" for row in rows for line in row.text.split("\n")
    )
    html = _PRE + "\n".join(lines) + "</pre>"
    return {"text/plain": "\n".join(map(str, rows)), "text/html": html}, {}


def _footer(transcript: Transcript, has_text: bool) -> dict[str, str]:
    html = "".join(f"<p><b>{_text(notice)}</b></p>" for notice in transcript.notices)
    plain = "".join(f"\n{notice}" for notice in transcript.notices)
    groups = rank_texts(transcript, _RANK_TEXT_CHARS) if has_text else []
    if len(groups) > 1:  # otherwise the log above is every rank's exact text
        items = "".join(
            f'<details style="margin-left:1.2em"><summary>{name_ranks(ranks)}</summary>'
            f"{_PRE}{_text(text) or '(no output)'}</pre></details>"
            for ranks, text in groups
        )
        if missing := transcript.logs.keys() - {rank for ranks, _ in groups for rank in ranks}:
            items += f"<p>%spmd_output shows {name_ranks(missing)}.</p>"
        html += f"<details><summary>{_LABEL}Output of each rank</span></summary>{items}</details>"
    return {"text/plain": plain, "text/html": html} if html else {}


def _text(text: str) -> str:
    return escape(without_colour(text), quote=False)


def _within_budget(rows: list[Row]) -> list[Row]:
    def fitting(part: list[Row], room: int) -> int:
        for at, row in enumerate(part):
            room -= (
                len(str(row).encode(errors="replace")) + len(_text(str(row))) + _ROW_MARKUP_BYTES
            )
            if room < 0:
                return at
        return len(part)

    if fitting(rows, _LOG_BYTES) == len(rows):
        return rows
    head = fitting(rows, _LOG_BYTES // 3)
    tail = len(rows) - fitting(rows[::-1], _LOG_BYTES * 2 // 3)
    ranks = frozenset().union(*(row.ranks for row in rows[head:tail]))
    return [*rows[:head], Row(ranks, OMITTED), *rows[tail:]]
