"""A node's reports and sightings as they travel to the hub: once for all ranks that agree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ...protocol.codec import Message
from ...protocol.ranks import Ranks, ranks_by_value
from .recovery import Inspection, Ledger, Sighting, Sightings


@dataclass(frozen=True)
class SharedLedger:
    ledger: Ledger
    ranks: Ranks


@dataclass(frozen=True)
class SharedInspection:
    inspection: Inspection  # whose own `rank` says nothing
    ranks: Ranks


@dataclass(frozen=True)
class Reports(Message):
    ledgers: tuple[SharedLedger, ...]
    inspections: tuple[SharedInspection, ...]

    @classmethod
    def of(cls, ledgers: Mapping[int, Ledger], inspections: Mapping[int, Inspection]) -> Reports:
        nameless = {rank: replace(found, rank=0) for rank, found in inspections.items()}
        return cls(
            tuple(SharedLedger(x, frozenset(r)) for x, r in ranks_by_value(ledgers).items()),
            tuple(SharedInspection(x, frozenset(r)) for x, r in ranks_by_value(nameless).items()),
        )


@dataclass(frozen=True)
class Likeness:
    """Ranks that look the same, but for two numbers that are each one's own."""

    shared: Sighting
    ranks: tuple[int, ...]
    progress: tuple[int | None, ...]
    traffic: tuple[int, ...]

    def sightings(self) -> Iterator[Sighting]:
        ledger, _, _, *rest = list(vars(self.shared).values())[1:]
        for rank, progress, traffic in zip(self.ranks, self.progress, self.traffic, strict=True):
            yield Sighting(rank, ledger, progress, traffic, *rest)


@dataclass(frozen=True)
class Likenesses(Message):
    """A node's `Sightings`, as they travel to the hub."""

    groups: tuple[Likeness, ...]

    @classmethod
    def of(cls, sightings: Sightings) -> Likenesses:
        alike: dict[Sighting, list[tuple[int, int | None, int]]] = {}
        for seen in sightings.ranks:
            shared = replace(seen, rank=0, progress=None, traffic=0)
            alike.setdefault(shared, []).append((seen.rank, seen.progress, seen.traffic))
        return cls(tuple(Likeness(each, *zip(*own, strict=True)) for each, own in alike.items()))
