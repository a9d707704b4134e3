"""The allocations that this machine has used and not seen end, so that none is forgotten.

Each has a file in Jupyter's data folder. The side panel lists them without any login.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
from jupyter_core.paths import jupyter_data_dir

from ..protocol.codec import from_fields, to_json
from ..protocol.records import Record
from ..schedulers.base import Phase
from ..schedulers.local import LocalScheduler
from ..transfer import atomic_files

VERSION = 1
_LONGEST_S = 14 * 86400  # for a job whose time limit is not known
_SAME_DEADLINE_S = 60


@dataclass(frozen=True)
class KnownJob:
    record: Record
    title: str
    line: str  # the magic that re-attaches to it
    notebook: str  # as the next, of the latest to attach
    kernel: str
    holder: int = field(default_factory=os.getpid)
    holder_began: float = field(default_factory=lambda: psutil.Process().create_time())
    noted: float = field(default_factory=time.time)
    deadline: float | None = None
    version: int = VERSION

    @property
    def is_attached(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.holder)
            is_same = abs(process.create_time() - self.holder_began) < 2
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False

    @property
    def has_ended(self) -> bool:
        if self.record.local:
            return LocalScheduler().state(self.record).phase is Phase.ENDED
        return time.time() > (self.deadline or self.noted + _LONGEST_S)


def note(job: KnownJob) -> None:
    with contextlib.suppress(OSError):  # a full or read-only home folder must not cost the job
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        with atomic_files.replacing(_folder() / f"{job.record.id}.json") as draft:
            draft.write_text(to_json(job))


def note_deadline(record: Record, deadline: float | None) -> None:
    for job in _read(record.id):
        if abs((job.deadline or 0) - (deadline or 0)) > _SAME_DEADLINE_S:
            note(replace(job, deadline=deadline))


def forget(record: Record) -> None:
    with contextlib.suppress(OSError):
        (_folder() / f"{record.id}.json").unlink()


def forget_all(has_ended: Callable[[KnownJob], bool]) -> list[KnownJob]:
    """Returns the others, the newest first."""
    others = []
    for job in _read("*"):
        forget(job.record) if has_ended(job) else others.append(job)
    return sorted(others, key=lambda job: -job.noted)


def _read(pattern: str) -> Iterator[KnownJob]:
    for file in _folder().glob(f"{pattern}.json"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # gone, or damaged
            if (fields := json.loads(file.read_text()))["version"] <= VERSION:
                yield from_fields(KnownJob, fields)


def _folder() -> Path:
    return Path(jupyter_data_dir(), "spmd-allocations")
