"""Terminal colours as CSS. The styles come from this file alone, never from a rank's text."""

from __future__ import annotations

import re

from .wording import without_colour

# Our own marks travel in the text as codes that no terminal uses.
_UNMARKED, RANGE, ODD = 900, 901, 902
_MARKS = {
    RANGE: "background-color:rgba(33,150,243,0.13);white-space:nowrap",
    ODD: "background-color:rgba(255,152,0,0.35);font-weight:bold;color:inherit",
}
# Middle tones, which can be read on light and on dark. Black and white follow the theme.
_PALETTE = ("", "#e5534b", "#2da44e", "#c08a00", "#3b8eea", "#b45fd1", "#14a3ad", "")
_GREY = "#7a8ca0"
_CODE = re.compile(r"\x1b\[([0-9;]{0,64})m")

Segment = tuple[str, str]  # text and its CSS


def mark(text: str, kind: int) -> str:
    return f"\x1b[{kind}m{text}\x1b[{_UNMARKED}m"


def segments(text: str) -> list[Segment]:
    found: list[Segment] = []
    style: dict[str, str] = {}
    for at, piece in enumerate(_CODE.split(text)):
        if at % 2:
            _apply([int(code or 0) for code in piece.split(";")], style)
        elif piece := without_colour(piece):
            found.append((piece, ";".join(filter(None, style.values()))))
    return found


def _apply(codes: list[int], style: dict[str, str]) -> None:
    while codes:
        code = codes.pop(0)
        if code in (38, 48):
            length = 2 if codes[:1] == [5] else 4
            colour, codes = _extended(codes[:length]), codes[length:]
            _paint(style, colour, behind=code == 48)
        elif 30 <= code <= 49 or 90 <= code <= 107:
            colour = _GREY if code == 90 else _PALETTE[code % 10] if code % 10 < 8 else ""
            _paint(style, colour, behind=40 <= code < 50 or code >= 100)
        elif code == 0:
            style.clear()
        elif code in (1, 22):
            style["weight"] = "font-weight:bold" if code == 1 else ""
        elif code in (4, 24):
            style["line"] = "text-decoration:underline" if code == 4 else ""
        elif code in (_UNMARKED, *_MARKS):
            style.pop("mark", None)  # so that it comes last, and wins
            style["mark"] = _MARKS.get(code, "")


def _paint(style: dict[str, str], colour: str, behind: bool) -> None:
    if behind and colour:  # faint, so that text of any colour stays readable on it
        red, green, blue = bytes.fromhex(colour[1:])
        style["behind"] = f"background-color:rgba({red},{green},{blue},0.25)"
    else:
        style["behind" if behind else "colour"] = colour and f"color:{colour}"


def _extended(codes: list[int]) -> str:
    """The nearest of our palette to one of 256 colours, or to a red, green and blue."""
    match codes:
        case [5, number] if number < 16:
            return _GREY if number == 8 else _PALETTE[number % 8]
        case [5, number] if number < 232:
            levels = [(number - 16) // size % 6 * 51 for size in (36, 6, 1)]
        case [5, number]:
            levels = [(number - 232) * 11] * 3
        case [2, *levels] if len(levels) == 3:
            pass
        case _:
            return ""
    low, high = min(levels), max(levels)
    if high - low < 40:
        return _GREY if 80 < high < 200 else ""
    return _PALETTE[sum(1 << at for at, level in enumerate(levels) if 2 * level > low + high)]
