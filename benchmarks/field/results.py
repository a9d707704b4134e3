"""The table's rows, with their samples and targets."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from .contenders import CONTENDERS, Spmd

US = Spmd.name
BEST_PEER = "the best peer"
FAR_BEHIND = 1.3
_PEERS = [kind.name for kind in CONTENDERS if kind is not Spmd]


@dataclass
class Row:
    title: str
    unit: str
    targets: tuple[Callable[[Row], str], ...] = ()  # each gives its verdict
    note: str = ""
    samples: dict[str, list[float]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # the reason, by contender
    failed: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, *values: float) -> None:
        self.samples.setdefault(name, []).extend(values)

    def median(self, name: str) -> float | None:
        """None after a failure, since the samples before it are then no fair figure."""
        measured = name in self.samples and name not in self.failed
        return statistics.median(self.samples[name]) if measured else None

    def best_peer(self) -> str | None:
        medians = {name: median for name in _PEERS if (median := self.median(name)) is not None}
        best = max if self.unit == "MB/s" else min
        return best(medians, key=medians.__getitem__, default=None)

    def is_far_behind(self, name: str) -> bool:
        """Of a peer that has been measured, or has failed."""
        if name not in _PEERS or (name not in self.samples and name not in self.failed):
            return False
        if (median := self.median(name)) is None:
            return True
        ratio = median / self.median(self.best_peer())
        return max(ratio, 1 / ratio) > FAR_BEHIND

    def verdicts(self) -> list[str]:
        if self.targets and self.median(US) is None:
            return ["**missed**: it failed" if US in self.failed else "not judged"]
        return [target(self) for target in self.targets]


def verdict(met: bool, figure: str) -> str:
    return f"{'met' if met else '**missed**'}: {figure}"


@dataclass(frozen=True)
class Ratio:
    """A bound on our median over another's."""

    other: str
    at_most: float | None = None
    at_least: float | None = None

    def __call__(self, row: Row) -> str:
        name = row.best_peer() if self.other == BEST_PEER else self.other
        if name is None or (theirs := row.median(name)) is None:
            return f"not judged without {self.other}"
        ratio = row.median(US) / theirs
        if self.at_most is not None:
            return verdict(ratio <= self.at_most, f"{ratio:.2f} of {name} (≤ {self.at_most})")
        return verdict(ratio >= self.at_least, f"{ratio:.2f} of {name} (≥ {self.at_least})")
