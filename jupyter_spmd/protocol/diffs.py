"""The calls that make up a diff. The ranks pass data to each other through their store."""

from __future__ import annotations

from dataclasses import dataclass

from .findings import Finding, Mesh
from .ranks import Ranks
from .work import Procedure

MAX_FINDINGS = 1000


@dataclass(frozen=True)
class Compared:
    findings: tuple[Finding, ...] = ()
    total: int = 0  # of findings, also those beyond the most that are sent
    tensors: int = 0  # that were compared, with other values
    notes: tuple[str, ...] = ()
    mesh: Mesh | None = None
    wants_samples: bool = False  # to say by how much the tensors differ
    order: int = 0  # of a watched cell's finding, among all outputs and gradients


@dataclass(frozen=True)
class Tolerance:
    """None stands for the default of the tensor's type."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class PostDigests(Procedure[None]):
    names: tuple[str, ...]


@dataclass(frozen=True)
class CompareDigests(Procedure[Compared]):
    """For one rank, which reads what those ranks have posted."""

    ranks: Ranks
    strict: bool


@dataclass(frozen=True)
class PostSamples(Procedure[None]):
    names: tuple[str, ...]


@dataclass(frozen=True)
class CompareSamples(Procedure[Compared]):
    """For the rank that has compared the digests."""


@dataclass(frozen=True)
class CompareToReference(Procedure[Compared]):
    name: str
    reference: str
    tolerance: Tolerance
    strict: bool
    has_own_batches: bool  # the reference's gradients differ between the ranks
    has_all_ranks: bool


@dataclass(frozen=True)
class WatchModules(Procedure[None]):
    """During the next cell."""

    names: tuple[str, ...]
    reference: str
    tolerance: Tolerance
    strict: bool


@dataclass(frozen=True)
class EndWatch(Procedure[Compared]):
    pass
