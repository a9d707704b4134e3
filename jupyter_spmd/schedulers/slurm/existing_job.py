"""A job that the user already holds: whether ranks can start in it, and how many."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace

from ...options.request import FOR_THE_QUEUE, Request
from ...options.values import Gpus
from ...output.wording import count
from ...protocol.errors import SpmdError
from ...transport.shell import Shell
from ..base import Phase
from ..job_script.allocation import JOB_NAME_PREFIX, Step
from .sbatch import CLEAN_ENVIRONMENT, PHASES

_NODE_GROUP = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=([0-9,-]+) (.*)", re.MULTILINE)
_GPU_NUMBERS = re.compile(r"[=,]gpu\b(?:[^,(]|\(null\))*\(IDX:([0-9,-]+)\)")


@dataclass(frozen=True)
class Node:
    name: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class HeldJob:
    id: str  # as in a record
    nodes: tuple[Node, ...]


def look_up(shell: Shell, wanted: str) -> HeldJob:
    """Raises `SpmdError` unless the job is the user's and is running."""
    number, _, cluster = wanted.partition(";")
    host, where = shell.transport.name, [f"--clusters={cluster}"] * bool(cluster)
    command = shlex.join(["scontrol", *where, "--details", "show", "job", number])
    answer = shell.run(f'{CLEAN_ENVIRONMENT}echo "spmd-user=$(id -u)"; {command}')
    jobs = re.split(r"^(?=JobId=)", answer.output, flags=re.MULTILINE)[1:]
    if not jobs and "Invalid job id" in answer.output:
        raise SpmdError(
            f"SLURM on {host} knows no job {number}: it has ended, or the id is wrong. "
            "`squeue --me` lists yours. Without job=, %allocate asks for new nodes."
        )
    if not jobs:
        said = re.sub(r"spmd-user=\d*", "", answer.output).strip()
        raise SpmdError(f"SLURM on {host} did not describe job {number}:\n{said}\nTry again.")
    text = next((job for job in jobs if _field("JobId", job) == number), jobs[0])
    _check_usable(f"Job {number} on {host}", text, _field("spmd-user", answer.output))
    groups = _NODE_GROUP.findall(text)
    listing = "; ".join(
        f"echo spmd-nodes=$(scontrol show hostnames {shlex.quote(group[0])})" for group in groups
    )
    names = re.findall(r"^spmd-nodes=(.*)", shell.run(listing).output, re.MULTILINE)
    # With one thread a core, CPU_IDs also lists the threads that cannot be used.
    average = int(_field("NumCPUs", text) or 1) // max(1, len(" ".join(names).split()))
    nodes = tuple(
        Node(name, max(1, min(average, _size(cpus))), sum(map(_size, _GPU_NUMBERS.findall(rest))))
        for (_, cpus, rest), line in zip(groups, names, strict=True)
        for name in line.split()
    )
    if not nodes:
        raise SpmdError(f"`{command}` on {host} lists no nodes. Try again once the job has them.")
    return HeldJob(_field("JobId", text) + (f";{cluster}" if cluster else ""), nodes)


def fit(request: Request, job: HeldJob) -> tuple[Request, Step]:
    """The request with the job's nodes and GPUs where it names none, and the step for it."""
    title = f"Job {job.id.partition(';')[0]}"
    if unusable := [f"{name}=" for name in FOR_THE_QUEUE if getattr(request, name)]:
        raise SpmdError(
            f"{title} has its nodes already, so {', '.join(unusable)} cannot apply. "
            "Leave that out, or leave out job= to ask for new nodes."
        )
    given = request.given
    if "nodes" in given and request.nodes > len(job.nodes):
        raise SpmdError(f"{title} has {count(len(job.nodes), 'node')}. Ask for fewer nodes=.")
    nodes = job.nodes[: request.nodes] if "nodes" in given else job.nodes
    gpus, cpus = min(node.gpus for node in nodes), min(node.cpus for node in nodes)
    if request.gpus.count > gpus:
        raise SpmdError(f"{title} has {count(gpus, 'GPU')} per node. Ask for fewer gpus=.")
    request = replace(
        request, nodes=len(nodes), gpus=request.gpus if "gpus" in given else Gpus(gpus)
    )
    if (wanted := (request.cpus or 0) * request.ranks_per_node) > cpus:
        raise SpmdError(
            f"{title} has {count(cpus, 'CPU')} per node, and this needs {wanted}. "
            "Ask for fewer cpus=, or leave it out to share them all."
        )
    return request, Step(job.id, tuple(node.name for node in nodes), wanted or cpus)


def _check_usable(title: str, text: str, user: str) -> None:
    owner, _, uid = _field("UserId", text).rstrip(")").partition("(")
    state = _field("JobState", text)
    if uid != user:
        raise SpmdError(f"{title} belongs to {owner}. Give one of yours: see `squeue --me`.")
    if PHASES.get(state) is Phase.ENDED:
        raise SpmdError(f"{title} has ended ({state}). Without job=, %allocate asks for new nodes.")
    ours = rf"^\s+StdOut=(.*)/allocations/{_field('JobName', text).removeprefix(JOB_NAME_PREFIX)}/"
    if re.fullmatch(JOB_NAME_PREFIX + "[0-9a-f-]+", _field("JobName", text)) and (
        found := re.search(ours, text, re.MULTILINE)
    ):
        raise SpmdError(
            f"{title} was started by jupyter_spmd, and is ending or has another state folder. "
            f"To re-attach, pass state_dir={shlex.quote(found[1])}."
        )
    if state != "RUNNING":
        reason = f" ({reason})" if (reason := _field("Reason", text)) != "None" else ""
        raise SpmdError(f"{title} is {state}{reason}. Run this again once it is running.")


def _field(name: str, text: str) -> str:
    found = re.search(rf"(?:^|\s){name}=(\S*)", text)
    return found[1] if found else ""


def _size(numbers: str) -> int:
    """How many there are in `0-2,16`."""
    spans = (span.split("-") for span in numbers.split(","))
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
