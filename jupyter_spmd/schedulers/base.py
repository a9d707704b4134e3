"""What starts and ends jobs: SLURM, plain hosts, or this machine."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Protocol

from ..protocol.records import Record
from .job_script.allocation import Plan


class Phase(enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class JobState:
    phase: Phase
    name: str = ""  # the scheduler's own word
    reason: str = ""
    start: str = ""
    nodes: str = ""
    limit: int | None = None  # in seconds, as is `left`
    left: int | None = None
    hopeless: str = ""  # for a job that would pend for ever, what to change
    job: str = ""  # the id, for a record that never got it


class Scheduler(Protocol):
    def command(self, plan: Plan) -> list[str]: ...

    def submit(self, plan: Plan) -> str:
        """Returns the job's id."""

    def state(self, record: Record) -> JobState: ...

    def cancel(self, record: Record) -> None:
        """Also ends a job whose id never reached its record."""

    def on_first_node(self, record: Record, folder: str, command: str) -> str:
        """Shell that becomes that command there, with its input and output."""


class SiteScheduler(Scheduler, Protocol):
    """One that starts jobs of its own, and not steps in the user's."""

    def jobs_named(self, prefix: str) -> list[str]:
        """The ids of the user's live jobs whose allocations' ids begin so."""
