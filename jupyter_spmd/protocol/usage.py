"""The ranks' memory and GPU use, in bands, so that ranks that use about as much cost one entry."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from .ranks import Ranks, ranks_by_value

_MEMORY_SPREAD = 0.05
_LOAD_SPREAD = 10  # percentage points


@dataclass(frozen=True)
class Band:
    """Each of these ranks has a value from `low` to `high`."""

    ranks: Ranks
    low: int
    high: int


@dataclass(frozen=True)
class Usage:
    """In MiB and percent. A rank is missing where its value is not known."""

    memory: tuple[Band, ...] = ()
    gpu_use: tuple[Band, ...] = ()
    gpu_memory: tuple[Band, ...] = ()


def exact_bands(values: Mapping[int, int | None], unit: int = 1) -> tuple[Band, ...]:
    known = {rank: value // unit for rank, value in values.items() if value is not None}
    return tuple(Band(frozenset(ranks), v, v) for v, ranks in ranks_by_value(known).items())


def pool(usages: Sequence[Usage]) -> Usage:
    """Joins bands that are close. Pooling the result again makes none wider than the spread."""
    return Usage(
        _join(chain.from_iterable(usage.memory for usage in usages), share=_MEMORY_SPREAD),
        _join(chain.from_iterable(usage.gpu_use for usage in usages), points=_LOAD_SPREAD),
        _join(chain.from_iterable(usage.gpu_memory for usage in usages), share=_MEMORY_SPREAD),
    )


def _join(bands: Iterable[Band], share: float = 0, points: int = 0) -> tuple[Band, ...]:
    runs: list[list[Band]] = []
    for band in sorted(bands, key=lambda band: (band.low, band.high)):
        if runs and band.high <= runs[-1][0].low * (1 + share) + points:
            runs[-1].append(band)
        else:
            runs.append([band])
    return tuple(
        Band(frozenset().union(*(b.ranks for b in run)), run[0].low, max(b.high for b in run))
        for run in runs
    )
