"""What a diff or a profile has found. These are part of the Python API."""

from __future__ import annotations

from dataclasses import dataclass

from .ranks import Ranks


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, which `str()` gives as a sentence.

    `kind` is "replicas", "reference", "not finite", "slow" or "leak". `name` is the tensor's, the
    module's or the line's, and `ranks` are the odd ones. For replicas, `groups` has the ranks that
    agree with each other, and `along` the mesh's dimensions in which they do not.
    `amount` is the largest difference, or else seconds or bytes for each step, where that is known.
    """

    kind: str
    name: str
    ranks: Ranks
    text: str
    amount: float | None = None
    groups: tuple[Ranks, ...] = ()
    along: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Mesh:
    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]  # with the last dimension changing fastest


@dataclass(frozen=True)
class RankProfile:
    """Where a rank's time went, in shares of 1, and its memory in bytes.

    `busiest` is the line in which it worked longest. The growths are in bytes a second, and are
    0 unless the memory's low points kept rising.
    """

    rank: int
    computing: float
    waiting: float
    loading: float
    busiest: str
    memory: int
    memory_growth: float
    gpu_memory: int
    gpu_memory_growth: float
