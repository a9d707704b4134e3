"""Snapshots of training state: what is stored with one, and the requests and calls about them."""

from __future__ import annotations

from dataclasses import dataclass, field

from .codec import Message
from .ranks import Ranks
from .work import Procedure

MANIFEST = "spmd-snapshot.json"  # beside the files of torch.distributed.checkpoint
SNAPSHOT_VERSION = 1


@dataclass(frozen=True)
class Push:
    """Variables that the notebook has pushed. Here and below, no `ranks` means all."""

    names: tuple[str, ...]
    ranks: Ranks | None
    size: int
    digest: str  # of the payload, or empty if that was too large to be remembered


@dataclass(frozen=True)
class SetupCell:
    code: str
    ranks: Ranks | None = None
    id: str = ""  # Jupyter's
    kernel: int = 0  # some front ends give a cell another id when the notebook is opened again
    pushes: tuple[Push, ...] = ()  # those that were in force when it ran


@dataclass(frozen=True)
class Setup:
    cells: tuple[SetupCell, ...] = ()
    pushes: tuple[Push, ...] = ()  # those that are in force now

    @property
    def payloads(self) -> dict[str, int]:
        """The sizes, by digest."""
        every = (*self.pushes, *(push for cell in self.cells for push in cell.pushes))
        return {push.digest: push.size for push in every if push.digest}


@dataclass(frozen=True)
class KeepSettings:
    names: tuple[str, ...]
    ranks: Ranks | None = None
    every: float = 0.0  # in seconds
    steps: int = 0
    folder: str | None = ""  # still to be expanded; empty for the default, and None for no disk


@dataclass(frozen=True)
class Manifest:
    allocation: str
    job: str
    number: int  # within its allocation
    step: int
    taken_at: float
    nodes: int
    procs: int
    settings: KeepSettings
    setup: Setup = field(default_factory=Setup)
    version: int = SNAPSHOT_VERSION

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs


@dataclass(frozen=True)
class SnapshotInfo:
    """The one that %spmd_resume would load."""

    step: int
    age: float
    job: str = ""  # if an earlier one took it
    path: str = ""  # once it is on the disk
    outlasts_job: bool = True


# Notebook to hub.


class GetSetup(Message):
    """Answered by `SetSetup`."""


class SetSetup(Message):
    setup: Setup


class StorePayload(Message):
    """It comes with the part of a push's payload that begins at `offset`."""

    digest: str
    offset: int


class OpenStoredPush(Message):
    """As `OpenPush`, with a payload that the hub has."""

    digest: str
    ranks: Ranks


class StartKeeping(Message):
    """Answered by `Keeping`, as are the next two."""

    settings: KeepSettings
    job: str
    sizes: tuple[int, ...]  # of each rank's state
    size_on_disk: int


class GetKeeping(Message):
    waits: bool = False  # until the newest snapshot has been written


class StopKeeping(Message):
    pass


class Keeping(Message):
    settings: KeepSettings | None
    grant: int  # the ranks know of all this once they have the grant of that number
    newest: SnapshotInfo | None
    folder: str  # empty if the snapshots stay in memory
    note: str = ""  # why they do
    problem: str = ""  # with the latest snapshot


class PrepareResume(Message):
    """Find a snapshot, stop keeping, and replace the ranks that are dead or unfit."""

    job: str = ""
    folder: str = ""
    dry_run: bool = False


class ResumePrepared(Message):
    manifest: Manifest
    info: SnapshotInfo
    in_memory: bool
    grant: int
    setup: Setup  # what has been run on these ranks
    settings: KeepSettings | None  # to go on with
    replaced: Ranks = frozenset()
    lost_nodes: tuple[str, ...] = ()


# Calls.


@dataclass(frozen=True)
class StateSize:
    in_memory: int
    on_disk: int  # this rank's share, as replicas are written once


@dataclass(frozen=True)
class MeasureState(Procedure[StateSize]):
    names: tuple[str, ...]
    keepers: int


@dataclass(frozen=True)
class TakeSnapshot(Procedure[None]):
    grant: int
    only_waits: bool = False  # for that grant, so that the next cell finds it there


@dataclass(frozen=True)
class StateDropped:
    step: int  # the latest that the rank had taken
    holders: tuple[str, ...] = ()  # variables that still lead to the old model
    has_moved: bool = False  # what they hold, off the GPU


@dataclass(frozen=True)
class DropState(Procedure[StateDropped]):
    """Make room for what the set-up builds."""

    is_interruptible = False
    names: tuple[str, ...]
    inputs: tuple[str, ...]  # variables that the set-up uses, and does not make
    has_new_ranks: bool


@dataclass(frozen=True)
class SnapshotLoaded:
    per_rank: tuple[str, ...] = ()  # variables that were not the same on all ranks


@dataclass(frozen=True)
class LoadSnapshot(Procedure[SnapshotLoaded]):
    step: int
    world_size: int  # that took it
    grant: int  # which says where it is in the node's memory
    path: str = ""  # to read it from the disk instead
