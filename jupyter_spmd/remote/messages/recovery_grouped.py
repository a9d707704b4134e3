"""A node's reports and probe results as they travel to the hub: once for all ranks that agree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ...protocol.codec import Message
from ...protocol.ranks import Ranks, ranks_by_value
from .recovery import Inspection, ProbeResult, ProbeResults, RankCounters


@dataclass(frozen=True)
class SharedCounters:
    counters: RankCounters
    ranks: Ranks


@dataclass(frozen=True)
class SharedInspection:
    inspection: Inspection  # whose own `rank` says nothing
    ranks: Ranks


class Reports(Message):
    all_counters: tuple[SharedCounters, ...]
    inspections: tuple[SharedInspection, ...]

    @property
    def ranks(self) -> Ranks:
        parts = (*(each.ranks for each in self.all_counters), *(x.ranks for x in self.inspections))
        return frozenset[int]().union(*parts)

    @classmethod
    def of(
        cls, all_counters: Mapping[int, RankCounters], inspections: Mapping[int, Inspection]
    ) -> Reports:
        nameless = {rank: replace(found, rank=0) for rank, found in inspections.items()}
        return cls(
            tuple(SharedCounters(x, frozenset(r)) for x, r in ranks_by_value(all_counters).items()),
            tuple(SharedInspection(x, frozenset(r)) for x, r in ranks_by_value(nameless).items()),
        )


@dataclass(frozen=True)
class ResultGroup:
    """Ranks that look the same, but for two numbers that are each one's own."""

    shared: ProbeResult
    ranks: tuple[int, ...]
    progress: tuple[int | None, ...]
    traffic: tuple[int, ...]

    def results(self) -> Iterator[ProbeResult]:
        counters, _, _, *rest = list(vars(self.shared).values())[1:]
        for rank, progress, traffic in zip(self.ranks, self.progress, self.traffic, strict=True):
            yield ProbeResult(rank, counters, progress, traffic, *rest)


class GroupedResults(Message):
    """A node's `ProbeResults`, as they travel to the hub."""

    groups: tuple[ResultGroup, ...]

    @classmethod
    def of(cls, results: ProbeResults) -> GroupedResults:
        alike: dict[ProbeResult, list[tuple[int, int | None, int]]] = {}
        for seen in results.ranks:
            shared = replace(seen, rank=0, progress=None, traffic=0)
            alike.setdefault(shared, []).append((seen.rank, seen.progress, seen.traffic))
        return cls(tuple(ResultGroup(each, *zip(*own, strict=True)) for each, own in alike.items()))
