"""Naming what ended a job."""

from __future__ import annotations

import re
import time

from ..protocol.messages import TOLD_TO_STOP
from ..schedulers.base import JobState, Phase
from .job import Job

_TIME_LIMIT = "it reached its time limit"
_PREEMPTED = "it was preempted by another job"
_NODE_FAILURE = "a node failed"
_CANCELLED = "it was cancelled, with scancel or by an administrator"
_BY_STATE = {
    "TIMEOUT": _TIME_LIMIT,
    "PREEMPTED": _PREEMPTED,
    "NODE_FAIL": _NODE_FAILURE,
    "BOOT_FAIL": _NODE_FAILURE,
    "CANCELLED": _CANCELLED,
    "OUT_OF_MEMORY": "it ran out of memory, so ask for more mem=",
    "DEADLINE": "it reached its deadline",
}
_BY_REASON = {"TimeLimit": _TIME_LIMIT, "NodeDown": _NODE_FAILURE}  # shown while it is COMPLETING
# What slurmstepd writes in the log, which lasts after squeue has forgotten the job.
_BY_LOG = {
    r"CANCELLED AT \S+ DUE TO TIME LIMIT": _TIME_LIMIT,
    r"CANCELLED AT \S+ DUE TO PREEMPTION": _PREEMPTED,
    r"CANCELLED AT \S+ DUE TO NODE FAILURE|Node failure on": _NODE_FAILURE,
    r"CANCELLED AT \S+ DUE TO JOB REQUEUE": "it was put back in the queue",
    r"CANCELLED AT \S+ DUE TO TASK FAILURE": "one of its tasks failed",
    r"CANCELLED AT \S+ (\*\*\*|DUE to SIGNAL)": _CANCELLED,
}
_GAPS_S = (0.5, 1, 2, 4, 8, 0)


def how_it_ended(job: Job, state: JobState, hubs_reason: str) -> tuple[str, str]:
    """The cause if one is known, and the end of the log if that may say more."""
    if not job.record.has_slurm or hubs_reason not in ("", TOLD_TO_STOP):
        return hubs_reason, "" if hubs_reason == TOLD_TO_STOP else job.log_tail()
    for gap in _GAPS_S:
        log = job.log_tail()
        logged = (cause for pattern, cause in _BY_LOG.items() if re.search(pattern, log))
        if cause := _BY_STATE.get(state.name) or _BY_REASON.get(state.reason) or next(logged, ""):
            failed = re.search(r"Node failure on (\S+)", log)
            return cause + (f" ({failed[1]})" if failed else ""), ""
        if state.phase is Phase.ENDED and state.name != "COMPLETING":
            break
        time.sleep(gap)  # the final state shows only once the nodes have been cleaned up
        state = job.state()
    if state.phase is Phase.ENDED and state.name not in ("", "COMPLETING", "COMPLETED"):
        return f"SLURM says {state.name}", log
    return hubs_reason, log
