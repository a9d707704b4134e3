"""A widget's present state as text and as HTML, which need no kernel behind them."""

from __future__ import annotations

import base64
import re
from html import escape, unescape
from typing import Any, NamedTuple

from ....output.wording import without_colour

_BAR_CELLS = 10
_MAX_HTML_CHARS = 4 * 2**20
_COLOURS = {"success": "#4caf50", "info": "#00bcd4", "warning": "#ff9800", "danger": "#f44336"}
_LINE_END = re.compile(r"<br\b[^<>]*>|</(?:tr|p|div|li|h[1-6])>", re.IGNORECASE)
_CELL_END = re.compile(r"</t[dh]>\s*", re.IGNORECASE)
_TAG = re.compile(r"<style\b[^<]*</style>|<[^<>]*>", re.IGNORECASE)


class _Look(NamedTuple):
    text: str = ""
    html: str = ""


def render(widget: Any) -> dict[str, str]:
    text, html = _look(widget)
    return {"text/plain": text} | ({"text/html": html} if 0 < len(html) < _MAX_HTML_CHARS else {})


def _look(widget: Any, is_in_tqdm: bool = False) -> _Look:
    layout = getattr(widget, "layout", None)
    if widget.comm is None or getattr(layout, "display", None) == "none":  # closed or hidden
        return _Look()
    if hasattr(widget, "children"):
        return _box(widget)
    label = getattr(widget, "description", "")
    match getattr(widget, "_view_name", ""):
        case "ProgressView":
            percent, bar, count = _progress(widget)
            return _row([_words(label), *([bar] if is_in_tqdm else [percent, bar, count])])
        case "HTMLView" | "HTMLMathView":
            return _row([_words(label), _Look(_text_in(widget.value), widget.value)])
        case "OutputView":
            return _column(list(map(_output, widget.outputs)))
        case "ImageView" if widget.format != "url":
            return _picture(f"image/{widget.format}", base64.b64encode(widget.value).decode())
        case "ButtonView":
            return _words(f"[{label}]")
        case name if name != "PasswordView" and widget.has_trait("value"):
            return _words(f"{label} {widget.value}".strip())
    return _words(repr(widget))


def _box(box: Any) -> _Look:
    looks = [_look(child, type(box).__name__ == "TqdmHBox") for child in box.children]
    for at, title in enumerate(getattr(box, "titles", ())[: len(looks)]):
        looks[at] = _column([_words(title or ""), looks[at]])
    return _row(looks) if box._view_name in ("HBoxView", "BoxView") else _column(looks)


def _row(looks: list[_Look]) -> _Look:
    text = " ".join(look.text for look in looks if look.text).replace("% |", "%|")
    parts = "".join(f'<div style="margin-right:8px">{html}</div>' for _, html in looks if html)
    style = "display:flex;flex-wrap:wrap;align-items:center"
    return _Look(text, parts and f'<div style="{style}">{parts}</div>')


def _column(looks: list[_Look]) -> _Look:
    text = "\n".join(look.text for look in looks if look.text)
    return _Look(text, "".join(f"<div>{html}</div>" for _, html in looks if html))


def _words(text: str) -> _Look:
    return _Look(text, escape(text))


def _progress(bar: Any) -> tuple[_Look, _Look, _Look]:
    share = (bar.value - bar.min) / ((bar.max - bar.min) or 1)
    colour = escape(bar.style.bar_color or _COLOURS.get(bar.bar_style, "#2196f3"))
    html = (
        f'<div role="progressbar" aria-valuenow="{share * 100:.0f}" '
        'style="width:220px;height:16px;background-color:rgba(128,140,160,0.25)">'
        f'<div style="width:{share:.1%};height:16px;background-color:{colour}"></div></div>'
    )
    cells = "█" * int(share * _BAR_CELLS)
    count = _words(f"{bar.value:g}/{bar.max:g}")
    return _Look(f"{share:.0%}"), _Look(f"|{cells:<{_BAR_CELLS}}|", html), count


def _text_in(html: str) -> str:
    spaced = _LINE_END.sub("\n", _CELL_END.sub(" ", html))
    lines = unescape(_TAG.sub("", spaced)).replace("\N{FIGURE SPACE}", " ").split("\n")
    return "\n".join(filter(None, map(str.strip, lines)))


def _output(output: dict[str, Any]) -> _Look:
    data = output.get("data", {})
    text = without_colour(output.get("text") or data.get("text/plain", "")).rstrip("\n")
    if html := data.get("text/html"):
        return _Look(_text_in(html), html)
    if mime := next((mime for mime in ("image/png", "image/jpeg") if mime in data), ""):
        return _picture(mime, data[mime], text)
    if svg := data.get("image/svg+xml"):
        return _picture("image/svg+xml", base64.b64encode(svg.encode()).decode(), text)
    return _Look(text, f'<pre style="margin:0">{escape(text)}</pre>')


def _picture(mime: str, encoded: str, text: str = "An image") -> _Look:
    source = escape(f"data:{mime};base64,{encoded}")
    return _Look(text, f'<img alt="{escape(text)}" src="{source}">')
