"""Waiting for a job to get its nodes and start its ranks."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..protocol.errors import Code, SpmdError
from ..protocol.records import LAST_STAGE
from ..schedulers.base import JobState, Phase
from ..transport.base import TransportError
from .job import LOOK_GAP_S, Job, Progress

_FIRST_QUERY_GAP_S = 0.5
_LONGEST_QUERY_GAP_S = 30.0  # squeue costs the whole cluster; a look at the folder does not
_LOOKS = 16  # in one command, which an interrupt has to wait for
_LONGEST_LOOK_GAP_S = 2.0
_RECONNECT_GAP_S = 5.0
_MAX_ERRORS_SHOWN = 4
_UNKNOWN = JobState(Phase.UNKNOWN)


def wait_until_ready(
    job: Job, report: Callable[[str], None], look_elsewhere: Callable[[], None] = lambda: None
) -> None:
    began = next_query = time.monotonic()
    state, query_gap = _UNKNOWN, _FIRST_QUERY_GAP_S
    is_starting = False
    while True:
        try:
            if time.monotonic() >= next_query:
                state = job.state()
                next_query = time.monotonic() + query_gap
                query_gap = min(query_gap * 2, _LONGEST_QUERY_GAP_S)
            progress = job.progress(_LOOKS if is_starting else 0)
            if progress.ended or progress.errors:  # files that were read first may be there now
                progress = job.progress()
        except TransportError as error:  # the job keeps its place in the queue meanwhile
            report(f"{job.title}: reconnecting. {error}")
            time.sleep(_RECONNECT_GAP_S)
            continue
        except SpmdError as refusal:  # of a new login, which may be no more than a mistyped code
            raise TransportError(str(refusal)) from refusal
        if progress.ready:
            return
        check_start(job, progress, job.title, state)
        look_elsewhere()
        report(_describe(job, state, progress))
        gap = min((time.monotonic() - began) / 50, _LONGEST_LOOK_GAP_S)
        is_starting = gap < _LOOKS * LOOK_GAP_S  # later, a moment is not worth so many looks
        time.sleep(LOOK_GAP_S if is_starting else gap)


def check_start(job: Job, progress: Progress, title: str, state: JobState = _UNKNOWN) -> None:
    if state.hopeless:
        raise SpmdError(
            f"{title} could never start ({state.reason}), so it was withdrawn. {state.hopeless}"
        )
    code = Code.NO_START if progress.stage == LAST_STAGE else None
    if progress.errors:
        errors = "\n".join(progress.errors[:_MAX_ERRORS_SHOWN])
        stage = f" during {progress.stage}" if progress.stage else ""
        raise SpmdError(f"{title} failed{stage}.\n{errors}{job.log_tail()}", code=code)
    if progress.ended or state.phase is Phase.ENDED:
        how = f" ({state.name})" if state.phase is Phase.ENDED and state.name else ""
        if progress.stage:
            raise SpmdError(
                f"{title} ended{how} during {progress.stage}.{job.log_tail()}", code=code
            )
        log = job.log_tail()
        hint = (
            f" The nodes must be able to write to {job.folder}; "
            "if they cannot, pass a shared state_dir=."
            if job.record.has_slurm
            and state.name != "CANCELLED"
            and "Unable to create step" not in log
            else ""
        )
        raise SpmdError(f"{title} ended{how} before it reported anything.{hint}{log}")


def _describe(job: Job, state: JobState, progress: Progress) -> str:
    if progress.stage:
        return f"{job.title}: waiting for {progress.stage}…"
    if state.phase is Phase.RUNNING:
        return f"{job.title}: starting…"
    if state.phase is Phase.UNKNOWN:
        said = state.name or state.reason
        return f"{job.title}: state unknown ({said}). Still waiting; interrupt to cancel."
    reason = f" ({state.reason})" if state.reason else ""
    start = f"{state.start} (cluster time)" if state.start else "not known yet"
    return f"{job.title} is {state.name}{reason}. Expected start: {start}. Interrupt to cancel."
