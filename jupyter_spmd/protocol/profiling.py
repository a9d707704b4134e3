"""The calls that make up a profile."""

from __future__ import annotations

from dataclasses import dataclass

from .findings import Finding, RankProfile
from .ranks import Ranks
from .transfers import Identity, Packed
from .work import Procedure


@dataclass(frozen=True)
class BeginProfile(Procedure[None]):
    """For `seconds`, or for `steps` from a pause, or else for the next cell."""

    seconds: float = 0
    steps: int = 0
    traced: Ranks = frozenset()  # which also run torch's profiler


@dataclass(frozen=True)
class Progress:
    has_ended: bool


@dataclass(frozen=True)
class AwaitProfile(Procedure[Progress]):
    """Returns within a second or so, since a task beside a cell cannot always be interrupted."""


@dataclass(frozen=True)
class Traced:
    size: int  # of its events, as JSON
    host: str
    marks: tuple[int, ...]  # its clock's nanoseconds, at moments that were the same on all ranks


@dataclass(frozen=True)
class Posted:
    has_samples: bool
    trace: Traced | None = None


@dataclass(frozen=True)
class PostProfile(Procedure[Posted]):
    """Ends it, and leaves the samples in the ranks' store."""


@dataclass(frozen=True)
class DropProfile(Procedure[None]):
    pass


@dataclass(frozen=True)
class Summary:
    ranks: tuple[RankProfile, ...]
    findings: tuple[Finding, ...]
    seconds: float
    step_time: float | None


@dataclass(frozen=True)
class Summarize(Procedure[Summary]):
    """For one rank, which reads what those ranks have posted."""

    ranks: Ranks


@dataclass(frozen=True)
class PackTrace(Procedure[Packed]):
    """Offers the events as JSON with commas between them, compressed by zlib."""

    origins: dict[str, int]  # by host, what its clock showed at the trace's time 0
    identity: Identity | None
