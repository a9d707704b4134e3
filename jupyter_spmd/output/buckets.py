"""A curve of any length in a fixed amount of memory, with its spikes.

Each bucket of steps has every rank's lowest, highest and latest value. When the steps outgrow the
buckets, neighbours are joined.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..protocol.ranks import Ranks
from .outliers import FEWEST_RANKS, LEAST_SHARE, SPREADS

_BUCKETS = 256
_FINEST = 2**-10  # a bucket's width, where steps are fractions of an epoch
_MOST_ODD = 3
_LARGEST = 1e37  # of 32-bit floats, with room for differences
_LOG_RATIO = 1_000

Array = np.ndarray[Any, Any]
Line = list[float | None]


class Band(NamedTuple):
    """All lists have an item for each step. The odd ranks are no part of the first three."""

    steps: list[float]
    low: Line
    middle: Line
    high: Line
    odd: dict[int, Line]
    is_log: bool  # whether its values span so much that only a log scale shows them


class Buckets:
    """Owns the arrays of one curve, which have a row for each rank that has printed it."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._values: Array = _blank(1)
        self._steps: Array = np.full(_BUCKETS, np.nan)  # the latest in each
        self._start = self._width = 0.0

    def add(self, ranks: Ranks, steps: Sequence[float], values: Sequence[float]) -> None:
        if not steps:
            return
        if not self._width:
            self._start, self._width = steps[0], 1.0 if steps[-1] % 1 == 0 else _FINEST
        while steps[-1] - self._start >= _BUCKETS * self._width:
            self._widen()
        at = np.maximum((np.array(steps) - self._start) // self._width, 0).astype(int)
        new, (low, high, latest) = np.clip(values, -_LARGEST, _LARGEST), _blank(1)[:, 0]
        np.fmin.at(low, at, new.astype(np.float32))
        np.fmax.at(high, at, new.astype(np.float32))
        np.fmax.at(self._steps, at, steps)
        latest[at] = new
        rows = self._rows_of(ranks)
        self._values[:, rows] = _joined(self._values[:, rows], (low, high, latest))

    def _rows_of(self, ranks: Ranks) -> list[int]:
        rows = [self._rows.setdefault(rank, len(self._rows)) for rank in ranks]
        if len(self._rows) > (room := self._values.shape[1]):
            more = _blank(max(room, len(self._rows) - room))
            self._values = np.concatenate([self._values, more], axis=1)
        return rows

    def _widen(self) -> None:
        half, values, steps = _BUCKETS // 2, self._values, self._steps
        values[..., :half] = _joined(values[..., ::2], values[..., 1::2])
        steps[:half] = np.fmax(steps[::2], steps[1::2])
        values[..., half:] = steps[half:] = np.nan
        self._width *= 2

    def band(self) -> Band:
        filled, ranks = ~np.isnan(self._steps), list(self._rows)
        if not ranks:
            return Band([], [], [], [], {}, False)
        low, high, latest = self._values[:, : len(ranks), filled]
        scores = np.fmax(_oddness(low), _oddness(high))
        most = min(_MOST_ODD, (len(ranks) - 1) // 2)
        odd = [row for row in np.argsort(-scores)[:most] if scores[row] > 1]
        usual = np.delete(np.arange(len(ranks)), odd)
        middle = _quantile(latest[usual], 0.5)
        # Of an odd rank's two extremes in a bucket, the one that is further out.
        own = np.where(high[odd] - middle > middle - low[odd], high[odd], low[odd])
        least, greatest = float(np.nanmin(low)), float(np.nanmax(high))
        return Band(
            self._steps[filled].tolist(),
            _line(np.fmin.reduce(low[usual])),
            _line(middle),
            _line(np.fmax.reduce(high[usual])),
            dict(sorted(zip((ranks[row] for row in odd), map(_line, own), strict=True))),
            least > 0 and greatest > _LOG_RATIO * least,
        )


def _blank(rows: int) -> Array:
    return np.full((3, rows, _BUCKETS), np.nan, np.float32)


def _joined(earlier: Array, later: Any) -> Array:
    latest = np.where(np.isnan(later[2]), earlier[2], later[2])
    return np.stack([np.fmin(earlier[0], later[0]), np.fmax(earlier[1], later[1]), latest])


def _quantile(values: Array, share: float) -> Array:
    """Of each column, over the rows that have a value. NumPy's own is far slower."""
    places = np.ceil(np.sum(~np.isnan(values), axis=0) * share).astype(int) - 1
    found: Array = np.take_along_axis(np.sort(values, axis=0), places[None], axis=0)[0]
    return found


def _oddness(values: Array) -> Array:
    """For each rank, over 1 if it is ever far from the others, by the rule for lines."""
    with np.errstate(all="ignore"):
        median = _quantile(values, 0.5)
        distances, size = abs(values - median), abs(median)
        spread = _quantile(distances, 0.75)
        # Among few ranks one step's spread is often small by chance, so the usual one counts too.
        usual = _quantile((spread / size)[:, None], 0.75)[0] * size
        limit = np.fmax(SPREADS * np.fmax(spread, usual), LEAST_SHARE * size)
        is_known = np.sum(~np.isnan(values), axis=0) >= FEWEST_RANKS
        scores: Array = np.nan_to_num(distances / limit * is_known).max(axis=1)
    return scores


def _line(values: Array) -> Line:
    return [None if value != value else float(f"{value:.5g}") for value in values.tolist()]
