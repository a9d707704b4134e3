"""Rows as HTML, with inline styles: Jupyter strips style sheets from untrusted notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from ...output.rows import Row, label_of
from ...output.styling import segments

_WIDEST_GUTTER = 16
_MOST_UNFOLDED, _HEAD_ROWS, _TAIL_ROWS = 120, 8, 22
_MUTED = "color:#7a8ca0"
_SOME = "color:#3b8eea"
_ODD = "color:#e07b00;font-weight:bold"
_ALARMING = "color:#e5534b;font-weight:bold"


def pre(html: str) -> str:
    """MathJax leaves what is in a `pre` alone."""
    return (
        f'<pre style="margin:0;white-space:pre-wrap;word-break:normal;font-size:13px">{html}</pre>'
    )


def text(printed: str) -> str:
    return "".join(_span(piece, style) for piece, style in segments(printed))


def muted(words: str) -> str:
    return _span(words, _MUTED)


def odd(words: str) -> str:
    return _span(words, _ODD)


def alarming(words: str) -> str:
    return _span(words, _ALARMING)


def details(summary: str, html: str, indent: bool = False) -> str:
    margin = "margin-left:1.2em" if indent else "margin-top:4px"
    return (
        f'<details style="{margin};font-size:13px">'
        f'<summary style="cursor:pointer">{summary}</summary>{html}</details>'
    )


def row(shown: Row, gutter: int = _WIDEST_GUTTER, common: bool = False) -> str:
    """`common` rows, which have all the ranks, draw the least attention."""
    label = " " * (gutter - len(shown.label)) + _span(
        shown.label, _ODD if shown.odd else _MUTED if common else _SOME
    )
    if shown.is_gap:
        return f"{label} {muted(shown.text)}"
    return "\n".join(f"{label} {text(line)}" for line in (shown.marked or shown.text).split("\n"))


def log(rows: Sequence[Row], most_ranks: int) -> str:
    """The labels stand in a gutter, so that the text lines up as one process's would."""
    widths = (len(each.label) for each in rows)
    gutter = max((width for width in widths if width <= _WIDEST_GUTTER), default=0)

    def lines(part: Sequence[Row]) -> str:
        return pre("\n".join(row(each, gutter, len(each.ranks) == most_ranks) for each in part))

    if len(rows) <= _MOST_UNFOLDED:
        return lines(rows)
    # The end has to stay in view as this replaces the widget.
    middle = rows[_HEAD_ROWS:-_TAIL_ROWS]
    summary = muted(f"{len(middle):,} more lines")
    if odd_ranks := frozenset().union(*{each.ranks for each in middle if each.odd}):
        summary += " " + odd(f"· odd values on {label_of(odd_ranks)}")
    return lines(rows[:_HEAD_ROWS]) + details(summary, lines(middle)) + lines(rows[-_TAIL_ROWS:])


def _span(words: str, style: str) -> str:
    escaped = escape(words, quote=False)
    return f'<span style="{style}">{escaped}</span>' if style else escaped
