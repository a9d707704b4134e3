"""Rows as HTML, with inline styles: Jupyter strips style sheets from untrusted notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from ...output.rows import Row
from ...output.styling import segments

_WIDEST_GUTTER = 16
_MOST_UNSCROLLED = 120
_MUTED = "color:#7a8ca0"
_SOME = "color:#3b8eea"
_ODD = "color:#e07b00;font-weight:bold"
_ALARMING = "color:#e5534b;font-weight:bold"


def pre(html: str, indent: int = 0) -> str:
    """MathJax leaves a `pre` alone. In nbconvert's HTML, only `code` has a fixed-width font."""
    style = "margin:0;white-space:pre-wrap;word-break:normal;font-size:13px"
    padding = f";padding-left:{indent}ch" if indent else ""
    return f'<pre style="{style}{padding}"><code>{html}</code></pre>'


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


def only_where_it_folds(html: str) -> str:
    """nbconvert's sanitizer would show `details` tags as text, and all that they hold.

    It also drops styles and keeps classes. Jupyter's style sheet hides this class.
    """
    return f'<div class="spmd-each jp-LastModified-hidden" style="display:block">{html}</div>'


def titled(html: str, title: str) -> str:
    return f'<span title="{escape(title)}">{html}</span>'


def beside(label: str, html: str) -> str:
    gutter = f'<div style="margin-right:1ch;white-space:nowrap">{pre(muted(label))}</div>'
    return f'<div style="display:flex">{gutter}<div>{html}</div></div>'


def row(shown: Row, gutter: int = _WIDEST_GUTTER, common: bool = False) -> str:
    """`common` rows, which have all the ranks, draw the least attention."""
    colour = _ODD if shown.odd else _MUTED if common else _SOME
    # The label hangs in the margin, so that a line which wraps stays out of the gutter.
    label = _span(shown.label.rjust(gutter), f"{colour};margin-left:-{gutter + 1}ch")
    if shown.is_gap:
        return f"{label} {muted(shown.text)}"
    return "\n".join(f"{label} {text(line)}" for line in (shown.marked or shown.text).split("\n"))


def log(rows: Sequence[Row], most_ranks: int) -> str:
    """The labels stand in a gutter, so that the text lines up as one process's would."""
    widths = (len(each.label) for each in rows)
    gutter = max((width for width in widths if width <= _WIDEST_GUTTER), default=0)
    lines = "\n".join(row(each, gutter, len(each.ranks) == most_ranks) for each in rows)
    html = pre(lines, gutter + 1)
    return html if len(rows) <= _MOST_UNSCROLLED else scrolled(html)


def scrolled(html: str) -> str:
    """A reversed column opens at its end, which has to stay in view as this replaces the widget."""
    style = "display:flex;flex-direction:column-reverse;max-height:32em;overflow:auto"
    return f'<div style="{style}"><div>{html}</div></div>'


def _span(words: str, style: str) -> str:
    escaped = escape(words, quote=False)
    return f'<span style="{style}">{escaped}</span>' if style else escaped
