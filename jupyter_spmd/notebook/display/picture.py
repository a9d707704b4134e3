"""The curves as one PNG, which shows in every viewer of notebooks, trusted or not.

Its background is clear and its colours are middle tones, for light and dark themes alike.
"""

from __future__ import annotations

import base64
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from ...output.buckets import Line
from ...output.curves import Chart

_SMALL, _LARGE = (250, 130), (380, 220)
_WIDEST = 760
_DRAWN, _KEPT = 4, 2  # pixels to one of the page's. Shrinking smooths the lines.
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 24, 14, 22
_TEXT, _GRID, _LINE, _BAND, _LOST = "#7a8ca0", "#7a8ca044", "#2f8ae0", "#2f8ae048", "#e5534b"
_ODD = ("#e07b00", "#b45fd1", "#14a3ad")
_NAME_CHARS = 24


def picture_of(charts: Sequence[Chart], is_large: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its data and metadata."""
    width, height = _LARGE if is_large else _SMALL
    columns = min(len(charts), _WIDEST // width)
    rows = math.ceil(len(charts) / columns)
    sheet = Image.new("RGBA", (columns * width * _KEPT, rows * height * _KEPT))
    for at, chart in enumerate(charts):
        row, column = divmod(at, columns)
        drawn = _Drawing(chart, width, height).draw().reduce(_DRAWN // _KEPT)
        sheet.paste(drawn, (column * drawn.width, row * drawn.height))
    sheet.quantize(128).save(file := io.BytesIO(), "PNG")
    data = {"image/png": base64.b64encode(file.getvalue()).decode(), "text/plain": ""}
    return data, {"image/png": {"width": columns * width}}


class _Drawing:
    """One chart. Its coordinates are the page's pixels."""

    def __init__(self, chart: Chart, width: int, height: int) -> None:
        self._chart, self._band = chart, (band := chart.band)
        self._right, self._bottom = width - _RIGHT, height - _BOTTOM
        self._image = Image.new("RGBA", (width * _DRAWN, height * _DRAWN))
        self._pen, self._font = ImageDraw.Draw(self._image), ImageFont.load_default(11 * _DRAWN)
        lines = (band.low, band.high, *band.odd.values())
        values = [value for line in lines for value in line if value is not None]
        steps = [*band.steps, *([chart.origin.at] if chart.origin else [])]
        self._values, self._steps = (min(values), max(values)), (min(steps), max(steps))

    def draw(self) -> Image.Image:
        chart, band = self._chart, self._band
        for value in set(self._values):
            self._line([(_LEFT, y := self._y(value)), (self._right, y)], _GRID, 1)
            self._text(_LEFT - 5, y, f"{value:.3g}", "rm")
        first, last = (f"{step:,.10g}" for step in self._steps)
        self._text(_LEFT, self._bottom + 5, first, "la")
        self._text(self._right, self._bottom + 5, f"{chart.axis} {last}", "ra")
        outline = [*self._points(band.high), *reversed(list(self._points(band.low)))]
        if len(outline) > 2:
            self._pen.polygon(_scaled(outline), _BAND, _BAND, _DRAWN)
        self._line(list(self._points(band.middle)), _LINE, 1.5)
        legend = [(chart.name[:_NAME_CHARS] + " (log)" * band.is_log, _TEXT)]
        for colour, (rank, line) in zip(_ODD, band.odd.items(), strict=False):
            self._line(list(self._points(line)), colour, 1.25)
            legend.append((f"rank {rank}", colour))
        widths = (self._font.getlength(f"{words}   ") / _DRAWN for words, _ in legend)
        for x, (words, colour) in zip(itertools.accumulate([_LEFT, *widths]), legend, strict=False):
            self._text(x, 4, words, "la", colour)
        if origin := chart.origin:
            self._line([(x := self._x(origin.at), _TOP), (x, self._bottom)], _LOST, 1.5)
            gap, anchor = (-4, "ra") if x > (_LEFT + self._right) / 2 else (4, "la")
            self._text(x + gap, _TOP + 2, origin.label, anchor, _LOST)
        return self._image

    def _x(self, step: float) -> float:
        first, last = self._steps
        return _LEFT + (self._right - _LEFT) * (step - first) / (last - first)

    def _y(self, value: float) -> float:
        low, high, at = map(math.log if self._band.is_log else float, (*self._values, value))
        share = (at - low) / (high - low) if high > low else 0.5
        return self._bottom - (self._bottom - _TOP) * share

    def _points(self, line: Line) -> Iterator[tuple[float, float]]:
        for step, value in zip(self._band.steps, line, strict=True):
            if value is not None:
                yield self._x(step), self._y(value)

    def _line(self, points: list[tuple[float, float]], colour: str, width: float) -> None:
        self._pen.line(_scaled(points), colour, round(width * _DRAWN), "curve")

    def _text(self, x: float, y: float, words: str, anchor: str, colour: str = _TEXT) -> None:
        self._pen.text((x * _DRAWN, y * _DRAWN), words, colour, self._font, anchor)


def _scaled(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(x * _DRAWN, y * _DRAWN) for x, y in points]
