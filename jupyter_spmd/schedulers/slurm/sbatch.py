"""Jobs through sbatch, squeue and scancel."""

from __future__ import annotations

import re
import shlex

from ...options import values
from ...protocol.errors import SpmdError
from ...protocol.records import NODES, Record
from ...transport.shell import Result, Shell
from ..base import JobState, Phase
from ..job_script.allocation import JOB_NAME_PREFIX, Plan, sbatch_command

PHASES = {
    **dict.fromkeys(("PENDING", "CONFIGURING"), Phase.PENDING),
    **dict.fromkeys(("RUNNING", "SUSPENDED", "STOPPED"), Phase.RUNNING),
    **dict.fromkeys(("COMPLETING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT"), Phase.ENDED),
    **dict.fromkeys(
        ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "DEADLINE"), Phase.ENDED
    ),
}
# SLURM accepts these requests and then leaves them pending. InvalidAccount is not among them, since
# 23.11 and 24.05 give it to good jobs where there is no accounting.
_HOPELESS = {
    "PartitionTimeLimit": "Ask for less time=, or for another partition=.",
    "PartitionNodeLimit": "Ask for another number of nodes=, or for another partition=.",
    "PartitionConfig": "Ask for less time= or fewer nodes=, or for another partition=.",
    "InvalidQOS": "Pass a qos= that you may use.",
    "AccountNotAllowed": "Pass an account= that this partition allows, or another partition=.",
    "QOSNotAllowed": "Pass a qos= that this partition allows, or another partition=.",
    "MaxMemPerLimit": "Ask for less mem=, or for another partition=.",
    "BadConstraints": "No nodes match the request; change it.",
    "DependencyNeverSatisfied": "Remove the dependency.",
}
_TOO_MUCH = re.compile(r"(QOS|Assoc)Max\w*Per(Job|Node)\w*")
_TOO_LITTLE = re.compile(r"QOSMin\w+")
# Variables of a job that Jupyter itself runs in, and those that filter what the commands see.
# Other SBATCH_* variables are the user's defaults, which our flags override.
CLEAN_ENVIRONMENT = """[ -z "${SLURM_JOB_ID-}" ] || unset TMPDIR ZE_AFFINITY_MASK \\
    CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
for name in $(compgen -e); do case $name in
    SLURM_CONF | SLURM_CONF_SERVER | SLURM_CLUSTERS | SLURM_JWT | SLURM_SACK_*) ;;
    SLURM_* | SLURMD_* | SRUN_* | PMIX_* | PMI_* | SQUEUE_* | SCANCEL_* | SCONTROL_* | \\
    SBATCH_WAIT | SBATCH_ARRAY_INX | SBATCH_ERROR | SBATCH_CPU_BIND* | SBATCH_MEM_BIND*)
        unset "$name" ;;
esac; done
"""
# These would add to --gpus-per-node, or clash with it, instead of giving way.
_NO_OTHER_GPUS = """unset SBATCH_GPUS SBATCH_GPUS_PER_TASK SBATCH_GPUS_PER_SOCKET
case ${SBATCH_GRES-} in *gpu*) unset SBATCH_GRES ;; esac
"""
_SUBMITTED = re.compile(
    r"^(?:Submitted batch job )?([0-9]+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE
)
SHOW_NAME = "scontrol show config | grep ^ClusterName"
_RELAY_FLAGS = (
    *("--overlap", "--nodes=1", "--ntasks=1", "--gres=none", "--mem=0", "--cpu-bind=none"),
    *("--mpi=none", "--chdir=/", "--job-name=spmd-relay", "--quiet"),
    "--unbuffered",  # or srun holds bytes back until a newline
)
_ROW = "spmd-job|%A|%T|%S|%N|%l|%L|%P|%r"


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


def cluster_name(shown: Result) -> str:
    found = re.search(r"^ClusterName\s*=\s*(\S+)", shown.output, re.M)
    return found[1] if found else ""


class Slurm:
    _IF_UNSURE = (
        "Run the same line again: if the job was queued, it is found and not submitted twice."
    )

    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def command(self, plan: Plan) -> list[str]:
        return sbatch_command(plan)

    def submit(self, plan: Plan) -> str:
        answer = self._run(self.command(plan), _NO_OTHER_GPUS if plan.request.gpus.count else "")
        host = self._shell.transport.name
        if answer.status == 127:
            raise SpmdError(f"{host} has no sbatch. Pass host= a login node of a SLURM cluster.")
        # Sites wrap sbatch and print banners around its answer, and it can fail after the job has
        # been queued. So the queue has the last word, and nothing is submitted twice.
        printed = _SUBMITTED.findall(answer.output)
        suffix = next((f";{cluster}" for _, cluster in printed if cluster), "")
        queue = self._squeue([*_by_name(plan.id), *split_id(suffix)[1]])
        for job, state, *_ in _rows(queue):
            # Some refusals also leave a job, which is listed as FAILED.
            if answer.status == 0 or PHASES.get(state) is not Phase.ENDED:
                return job + suffix
        if answer.status == 0 and len(printed) == 1:
            return str(printed[0][0]) + suffix
        if queue.status:
            raise SpmdError(
                f"SLURM on {host} did not say whether it took the job:\n{answer.output.strip()}\n"
                f"{queue.output.strip()}\n{self._IF_UNSURE}"
            )
        raise SpmdError(
            f"SLURM on {host} refused the job:\n{answer.output.strip()}\n"
            "Change the request; dry_run shows the whole sbatch command."
        )

    def state(self, record: Record) -> JobState:
        job, cluster = split_id(record.job)
        answer = self._squeue([f"--jobs={job}", *cluster] if job else _by_name(record.id))
        if not (rows := _rows(answer)):
            forgotten = answer.status == 0 or "Invalid job id" in answer.output
            return JobState(
                Phase.ENDED if forgotten else Phase.UNKNOWN, reason=answer.output.strip()
            )
        # One task of an array has the id of the whole, which lists them all.
        row = next((row for row in rows if row[0] == job), rows[0])
        found, name, start, nodes, limit, left, partitions, reason = row
        phase = PHASES.get(name, Phase.UNKNOWN)
        return JobState(
            phase,
            name,
            "" if reason == "None" else reason,
            "" if start in ("N/A", "Unknown") else start.replace("T", " "),
            nodes,
            read_seconds(limit),
            read_seconds(left),
            # With several partitions, the reason is only one partition's.
            remedy_for(reason) if phase is Phase.PENDING and "," not in partitions else "",
            found,
        )

    def jobs_named(self, prefix: str) -> list[str]:
        flags = ["--noheader", "--all", "--me", "--states=PENDING,RUNNING,SUSPENDED"]
        listing = self._run(["squeue", *flags, "--format=spmd-job|%A|%j"])
        return [row[0] for row in _rows(listing) if row[1].startswith(JOB_NAME_PREFIX + prefix)]

    def cancel(self, record: Record) -> None:
        job, cluster = split_id(record.job)
        answer = self._run(["scancel", *([*cluster, job] if job else _by_name(record.id))])
        if answer.status and self.state(record).phase is not Phase.ENDED:
            raise SpmdError(f"scancel failed, so the job may still run:\n{answer.output.strip()}")

    def on_first_node(self, record: Record, folder: str, command: str) -> str:
        first = f'"$(head -n 1 {shlex.quote(f"{folder}/{NODES}")})"'
        job, cluster = split_id(record.job)
        srun = shlex.join(["srun", f"--jobid={job}", *cluster, *_RELAY_FLAGS])
        return f"{CLEAN_ENVIRONMENT}exec {srun} --nodelist={first} {command}"

    def _squeue(self, selection: list[str]) -> Result:
        flags = ["--noheader", "--all", "--states=all", f"--format={_ROW}"]  # hidden partitions too
        return self._run(["squeue", *flags, *selection])

    def _run(self, command: list[str], before: str = "") -> Result:
        return self._shell.run(CLEAN_ENVIRONMENT + before + shlex.join(command))


def remedy_for(reason: str) -> str:
    if _TOO_LITTLE.fullmatch(reason):
        return "Ask for more, such as gpus=, or for another partition= or qos=."
    return "Ask for less." if _TOO_MUCH.fullmatch(reason) else _HOPELESS.get(reason, "")


def _by_name(allocation: str) -> list[str]:
    return [f"--name={JOB_NAME_PREFIX}{allocation}"]  # random, so it matches no other job


def split_id(recorded: str) -> tuple[str, list[str]]:
    """A job's number, and the flags that name its cluster."""
    job, _, cluster = recorded.partition(";")
    return job, [f"--clusters={cluster}"] if cluster else []


def _rows(answer: Result) -> list[list[str]]:
    lines = answer.output.splitlines()
    return [line.strip().split("|", 8)[1:] for line in lines if line.startswith("spmd-job|")]


def read_seconds(text: str) -> int | None:
    return values.seconds(text) if text[:1].isdigit() else None
