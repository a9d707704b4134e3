"""A batch job's state, from SLURM's word and the job's own reports. Pure functions."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from ...output.wording import count, duration
from ...protocol import batch_records, records
from ...protocol.batch_records import RunRecord
from ...schedulers.slurm.batch_queue import Row

REPORTS = (batch_records.OUTCOME, batch_records.STARTS, records.STAGE, f"{records.ERROR_PREFIX}*")
_ERRORS_SHOWN = 4


class BatchState(str, enum.Enum):
    PENDING = "pending"
    RUNNING = "running"
    UNKNOWN = "unknown"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"

    @property
    def has_ended(self) -> bool:
        return self not in (BatchState.PENDING, BatchState.RUNNING, BatchState.UNKNOWN)


_STATES = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD"), BatchState.PENDING),
    # A job that is being requeued is COMPLETING too.
    **dict.fromkeys(("RUNNING", "SUSPENDED", "STOPPED", "COMPLETING"), BatchState.RUNNING),
    **dict.fromkeys(("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"), BatchState.FAILED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), BatchState.TIMEOUT),
    "COMPLETED": BatchState.COMPLETED,
    "CANCELLED": BatchState.CANCELLED,
    "PREEMPTED": BatchState.PREEMPTED,
}


@dataclass(frozen=True, repr=False)
class BatchStatus:
    job: str
    state: BatchState
    starts: int
    time_left: int | None  # in seconds, while it runs
    detail: str

    def __repr__(self) -> str:
        left = "" if self.time_left is None else f", {duration(self.time_left)} left"
        requeued = self.starts - (self.state is not BatchState.PENDING)
        again = f", requeued {count(requeued, 'time')}" if requeued > 0 else ""
        return f"Job {self.job}: {self.state.value}{left}{again}. {self.detail}".rstrip()


def status_of(record: RunRecord, row: Row, reports: Mapping[str, str]) -> BatchStatus:
    state = _STATES.get(row.state, BatchState.UNKNOWN)
    outcome = reports.get(batch_records.OUTCOME)
    if outcome and row.state != "RUNNING":  # its log may lag
        state = BatchState(outcome)
    elif row.is_answer and not row.state and record.job:
        state = BatchState.FAILED
    return BatchStatus(
        record.job.partition(";")[0] or row.job or record.id,
        state,
        int(reports.get(batch_records.STARTS) or 0),
        row.left if row.state == "RUNNING" else None,
        _detail(record, state, row, reports),
    )


def _detail(record: RunRecord, state: BatchState, row: Row, reports: Mapping[str, str]) -> str:
    match state:
        case BatchState.PENDING if row.remedy:
            return f"It can never start ({row.reason}). {row.remedy}"
        case BatchState.PENDING if row.reason:
            return f"SLURM's reason is {row.reason}."
        case BatchState.UNKNOWN:
            return f"SLURM says: {row.state or row.reason or 'nothing of it yet'}."
        case BatchState.TIMEOUT | BatchState.PREEMPTED:
            is_used_up = int(reports.get(batch_records.STARTS) or 0) > record.requeue
            why = f"requeue={record.requeue} is used up" if is_used_up else "it was not requeued"
            return f"The script was stopped or warned before it ended, and {why}."
        case BatchState.FAILED:
            return _why_it_failed(row, reports)
    return ""


def _why_it_failed(row: Row, reports: Mapping[str, str]) -> str:
    names = sorted(name for name in reports if name.startswith(records.ERROR_PREFIX))
    errors = [reports[name] for name in names if reports[name]][:_ERRORS_SHOWN]
    if row.state not in ("", "FAILED"):
        errors.insert(0, f"SLURM says {row.state}.")
    if errors:
        return "\n".join(errors)
    if stage := reports.get(records.STAGE):
        return f"It gave no reason. It had got as far as {stage}."
    return "It left no report: it was cancelled in the queue, or its nodes do not see state_dir=."
