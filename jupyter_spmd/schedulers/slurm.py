"""Jobs through sbatch, squeue and scancel."""

from __future__ import annotations

import re
import shlex

from ..protocol.errors import SpmdError
from ..protocol.records import Record
from ..transport.shell import Result, Shell
from . import values
from .base import JobState, Phase
from .script import JOB_NAME_PREFIX, Plan, sbatch_command

_PHASES = {
    **dict.fromkeys(("PENDING", "CONFIGURING"), Phase.PENDING),
    **dict.fromkeys(("RUNNING", "SUSPENDED", "STOPPED"), Phase.RUNNING),
    **dict.fromkeys(("COMPLETING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT"), Phase.ENDED),
    **dict.fromkeys(
        ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "DEADLINE"), Phase.ENDED
    ),
}
# SLURM accepts these requests and then leaves them pending.
_HOPELESS = {
    "PartitionTimeLimit": "Ask for less time=, or for another partition=.",
    "PartitionNodeLimit": "Ask for another number of nodes=, or for another partition=.",
    "PartitionConfig": "Ask for less time= or fewer nodes=, or for another partition=.",
    "InvalidAccount": "Pass an account= that you may use.",
    "InvalidQOS": "Pass a qos= that you may use.",
    "BadConstraints": "No nodes match the request; change it.",
    "DependencyNeverSatisfied": "Remove the dependency.",
}
_PER_JOB_LIMIT = re.compile(r"(QOS|Assoc)Max\w*PerJob\w*")
# Variables of a job that Jupyter itself runs in, and those that filter what the commands see.
CLEAN_ENVIRONMENT = """for name in $(compgen -e); do case $name in
    SLURM_CONF | SLURM_CONF_SERVER | SLURM_CLUSTERS) ;;
    SLURM_* | SRUN_* | PMIX_* | PMI_* | SQUEUE_* | SCANCEL_*) unset "$name" ;;
esac; done
"""
_ROW = "spmd-job|%i|%T|%S|%N|%l|%L|%P|%r"


def is_configured(shell: Shell) -> bool:
    """Whether this machine is part of a cluster. Having SLURM installed is not enough."""
    answer = shell.run("scontrol ping")
    if answer.status == 127 or re.search(
        "configuration source|Unable to (open|process)", answer.output
    ):
        return False
    if not re.search(r"\bUP\b", answer.output):
        raise SpmdError(
            f"SLURM's controller does not answer:\n{answer.output.strip()}\n"
            "Try again later, or pass host=local to run on this machine."
        )
    return True


class Slurm:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def command(self, plan: Plan) -> list[str]:
        return sbatch_command(plan)

    def submit(self, plan: Plan) -> str:
        answer = self._run(self.command(plan))
        # Sites wrap sbatch, print banners around its answer, and may drop --parsable.
        found = re.findall(r"^(?:Submitted batch job )?([0-9]+(?:;\S+)?)\s*$", answer.output, re.M)
        if answer.status == 0 and len(found) == 1:
            return str(found[0])
        host = self._shell.transport.name
        if answer.status == 127:
            raise SpmdError(f"{host} has no sbatch. Pass host= a login node of a SLURM cluster.")
        # sbatch can fail after the job has been queued, so ask instead of submitting again.
        # Some refusals also leave a job, which is listed as FAILED.
        for job, state, *_ in _rows(self._squeue(_by_name(plan.id))):
            if _PHASES.get(state) is not Phase.ENDED:
                return job
        raise SpmdError(
            f"SLURM on {host} refused the job:\n{answer.output.strip()}\n"
            "Change the request; dry_run shows the whole sbatch command."
        )

    def state(self, record: Record) -> JobState:
        job, cluster = _split(record)
        answer = self._squeue([f"--jobs={job}", *cluster] if job else _by_name(record.id))
        if not (rows := _rows(answer)):
            forgotten = answer.status == 0 or "Invalid job id" in answer.output
            return JobState(
                Phase.ENDED if forgotten else Phase.UNKNOWN, reason=answer.output.strip()
            )
        _, name, start, nodes, limit, left, partitions, reason = rows[0]
        phase = _PHASES.get(name, Phase.UNKNOWN)
        hopeless = (
            "Ask for less." if _PER_JOB_LIMIT.fullmatch(reason) else _HOPELESS.get(reason, "")
        )
        return JobState(
            phase,
            name,
            "" if reason == "None" else reason,
            "" if start in ("N/A", "Unknown") else start.replace("T", " "),
            nodes,
            _seconds(limit),
            _seconds(left),
            # With several partitions, the reason is only one partition's.
            hopeless if phase is Phase.PENDING and "," not in partitions else "",
        )

    def cancel(self, record: Record) -> None:
        job, cluster = _split(record)
        answer = self._run(["scancel", *([*cluster, job] if job else _by_name(record.id))])
        if answer.status and self.state(record).phase is not Phase.ENDED:
            raise SpmdError(f"scancel failed, so the job may still run:\n{answer.output.strip()}")

    def _squeue(self, selection: list[str]) -> Result:
        return self._run(["squeue", "--noheader", "--states=all", f"--format={_ROW}", *selection])

    def _run(self, command: list[str]) -> Result:
        return self._shell.run(CLEAN_ENVIRONMENT + shlex.join(command))


def job_flags(record: Record) -> list[str]:
    """What makes an srun start a step in the allocation's job."""
    job, cluster = _split(record)
    return [f"--jobid={job}", *cluster]


def _by_name(allocation: str) -> list[str]:
    return [f"--name={JOB_NAME_PREFIX}{allocation}"]  # random, so it matches no other job


def _split(record: Record) -> tuple[str, list[str]]:
    job, _, cluster = record.job.partition(";")
    return job, [f"--clusters={cluster}"] if cluster else []


def _rows(answer: Result) -> list[list[str]]:
    lines = answer.output.splitlines()
    return [line.strip().split("|", 8)[1:] for line in lines if line.startswith("spmd-job|")]


def _seconds(text: str) -> int | None:
    return values.seconds(text) if text[:1].isdigit() else None
