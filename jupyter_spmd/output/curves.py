"""The numbers that ranks print as they train, and where those first stopped being finite."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ..protocol.ranks import Ranks, ranks_by_value
from .fields import zero_digits
from .readings import UNCOUNTED, Layout, layout_of
from .rows import label_of
from .screen import MAX_LINE_CHARS, as_lines

if TYPE_CHECKING:
    from .buckets import Band, Buckets

MOST_CHARTS = 12
_MOST_CANDIDATES = 500  # values that have been printed too seldom for a chart, such as settings
_FEWEST_POINTS, _FEWEST_WITHOUT_STEPS = 3, 10
_MOST_UNSORTED = 20_000  # points that wait to be put in their buckets


@dataclass(frozen=True)
class Origin:
    kind: str  # `NaN` or `infinity`
    ranks: Ranks
    name: str
    place: str
    axis: str
    at: float  # on that axis

    @property
    def label(self) -> str:
        """For a chart, which has little room."""
        return f"{self.kind} on {label_of(self.ranks)}"

    def __str__(self) -> str:
        ranks = f"rank{'s' * (len(self.ranks) > 1)} {label_of(self.ranks)[1:-1]}"
        return f"First {self.kind}: {ranks}, {self.place} ({self.name})"


class Chart(NamedTuple):
    name: str
    axis: str
    band: Band
    origin: Origin | None


class _Point(NamedTuple):
    step: float
    value: float
    line: str
    layout: Layout


class _Curve:
    """One named value of all ranks. Where its steps begin again, as in a new epoch, it runs on."""

    def __init__(self, name: str, axis: str) -> None:
        self.name, self.axis = name, axis
        self.origins: dict[str, Origin] = {}  # by kind
        self.is_long_enough = self._was_finite = False
        self._progress: dict[int, tuple[int, float, float]] = {}  # a count, a step and an offset
        self._unsorted: dict[Ranks, tuple[list[float], list[float]]] = {}
        self._waiting = 0
        self._buckets: Buckets | None = None

    def add(self, ranks: Ranks, points: list[_Point]) -> None:
        count, last, offset = self._progress.get(min(ranks), (0, 0.0, 0.0))
        steps, values = self._unsorted.setdefault(ranks, ([], []))
        for step, value, line, layout in points:
            count += 1
            step = count if self.axis == UNCOUNTED else step
            if step < last:
                offset += last + (step == 0)
            last = step
            if math.isfinite(value):
                self._was_finite = True
                steps.append(step + offset)
                values.append(value)
            elif math.isnan(value) or self._was_finite:  # a best loss begins as infinity
                kind = "NaN" if math.isnan(value) else "infinity"
                if kind not in self.origins or step + offset <= self.origins[kind].at:
                    place = layout.place(line) or f"{UNCOUNTED} {count}"
                    self._note(Origin(kind, ranks, self.name, place, self.axis, step + offset))
        self._progress.update(dict.fromkeys(ranks, (count, last, offset)))
        fewest = _FEWEST_WITHOUT_STEPS if self.axis == UNCOUNTED else _FEWEST_POINTS
        self.is_long_enough |= count >= fewest
        self._waiting += len(points)
        if self._waiting > _MOST_UNSORTED:
            self._sort()

    def _note(self, origin: Origin) -> None:
        if (known := self.origins.get(origin.kind)) and known.at == origin.at:
            origin = replace(origin, ranks=origin.ranks | known.ranks)
        self.origins[origin.kind] = origin

    def _sort(self) -> Buckets:
        from .buckets import Buckets  # NumPy is slow to import

        self._buckets = self._buckets or Buckets()
        for ranks, (steps, values) in self._unsorted.items():
            self._buckets.add(ranks, steps, values)
        self._unsorted, self._waiting = {}, 0
        return self._buckets

    def forget_points(self) -> None:
        self._unsorted, self._waiting, self._buckets = {}, 0, None

    def chart(self) -> Chart:
        origin = min(self.origins.values(), key=lambda each: each.at, default=None)
        return Chart(self.name, self.axis, self._sort().band(), origin)


class Curves:
    """Owns a transcript's curves, and each rank's unfinished line and latest step."""

    def __init__(self) -> None:
        self.revision = 0
        self.places: dict[int, str] = {}  # such as `step 60`
        self._charted: dict[tuple[str, str], _Curve] = {}  # by name and axis
        self._candidates: dict[tuple[str, str], _Curve] = {}
        self._origins: dict[tuple[str, str, str], Origin] = {}  # in the order of their coming
        self._unfinished: dict[int, str] = {}

    def write(self, ranks: Ranks, text: str) -> None:
        if self._unfinished.keys().isdisjoint(ranks):
            self._read(ranks, text)
            return
        starts = {rank: self._unfinished.pop(rank, "") for rank in ranks}
        for start, members in ranks_by_value(starts).items():
            self._read(frozenset(members), start + text)

    def _read(self, ranks: Ranks, text: str) -> None:
        whole, _, rest = as_lines(text).rpartition("\n")
        if rest:
            self._unfinished.update(dict.fromkeys(ranks, rest[:MAX_LINE_CHARS]))
        masks = zero_digits(whole).split("\n")
        layouts = {mask: layout_of(mask) for mask in set(masks)}
        if not (ranks and any(each.counters or each.values for each in layouts.values())):
            return
        lines = whole.split("\n")
        if any(layout.values for layout in layouts.values()):
            self._add(ranks, zip(lines, map(layouts.__getitem__, masks), strict=True))
        for line, mask in zip(reversed(lines), reversed(masks), strict=True):
            if place := layouts[mask].place(line):
                self.places.update(dict.fromkeys(ranks, place))
                break

    def _add(self, ranks: Ranks, lines: Iterable[tuple[str, Layout]]) -> None:
        found: dict[tuple[str, str], list[_Point]] = {}
        for line, layout in lines:
            axis, counters, values = layout
            step = float(line[counters[axis]].replace(",", "")) if counters else 0.0
            for prefix, name, number in values:
                point = _Point(step, float(line[number].replace(",", "")), line, layout)
                found.setdefault((prefix + line[name], axis), []).append(point)
        self.revision += 1
        for key, points in found.items():
            curve = self._charted.get(key) or self._candidates.pop(key, None) or _Curve(*key)
            curve.add(ranks, points)
            self._keep(key, curve)

    def _keep(self, key: tuple[str, str], curve: _Curve) -> None:
        is_a_series = curve.is_long_enough or curve.axis != UNCOUNTED
        for kind, origin in curve.origins.items() if is_a_series else ():
            if len(self._origins) < _MOST_CANDIDATES or (*key, kind) in self._origins:
                self._origins[(*key, kind)] = origin
        if curve.is_long_enough and len(self._charted) < MOST_CHARTS:
            self._charted[key] = curve
        elif key not in self._charted:
            if curve.is_long_enough:
                curve.forget_points()
            self._candidates[key] = curve
            if len(self._candidates) > _MOST_CANDIDATES:
                del self._candidates[next(iter(self._candidates))]

    def charts(self) -> list[Chart]:
        charts = (curve.chart() for curve in self._charted.values())
        return [chart for chart in charts if len(chart.band.steps) > 1]

    def origins(self) -> list[Origin]:
        """The first NaN, after the first infinity if that came before it.

        A gradient's norm is lost on all ranks at once, so a value with fewer ranks goes first.
        """
        axis = next((origin.axis for origin in self._origins.values()), "")
        comparable = (origin for origin in self._origins.values() if origin.axis == axis)
        first: dict[str, Origin] = {}
        for origin in sorted(comparable, key=lambda each: (each.at, len(each.ranks))):
            if "NaN" not in first:
                first.setdefault(origin.kind, origin)
        return list(first.values())
