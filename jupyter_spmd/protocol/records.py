"""The files in an allocation's folder, which the notebook and every node can read."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TypeVar

from .codec import from_fields
from .errors import SpmdError

PROTOCOL_VERSION = 2  # ends with different ones cannot talk
RECORD_VERSION = 1
# A release that knows no steps would cancel the user's whole job, so it has to refuse the record.
STEP_RECORD_VERSION = 2
# One that knows no plain hosts would give a process id to scancel.
HOSTS_RECORD_VERSION = 3

RECORD = "record.json"
SECRETS = "secrets.json"  # exists for exactly as long as the allocation is wanted
SCRIPT = "job.sh"
LOG = "job.log"
ON_NODE = "on_node.sh"
JOURNAL = "journal.jsonl"
# Start-up reports through small files because NFS holds back a file that is still open, as the
# log is.
STAGE = "stage"
LAST_STAGE = "the start of the ranks"  # what that file says once the set-up lines have run
NODES = "nodes"
HUB = "hub.json"
READY = "ready"
ERROR_PREFIX = "error-"
REASON = "reason"
ENDED = "ended"
DEADLINE = "deadline"  # the job's start and end in seconds of the epoch, as SLURM last gave them
KEPT = "kept"  # in the state folder, with a folder of snapshots for each owner
TOLD = "told"  # the user knows that it has ended

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """Its nodes are SLURM's, or plain hosts, or else `local`: played by the notebook's machine."""

    id: str
    owner: str
    local: bool
    nodes: int
    gpus: int
    procs: int
    linger: float | None
    start_timeout: float
    options: dict[str, str]  # what was asked for, to recognise the same request again
    job: str = ""
    version: int = RECORD_VERSION
    bundle: str = ""  # the path of the zip that it runs
    cluster: str = ""  # SLURM's name for it, since several may share a home folder
    step: bool = False  # whether `job` is the user's own, of which only our steps may be ended
    profile: str = ""
    profile_files: tuple[str, ...] = ()
    profile_options: dict[str, str] = field(default_factory=dict)  # as `options`, of it alone
    kernel: str = ""  # the id of its notebook's, which outlasts renaming the notebook
    notebook_file: int = 0  # its inode, which does too
    machine: str = ""  # of plain hosts, the first one's own name; `job` is a process id there

    @property
    def has_slurm(self) -> bool:
        return not (self.local or self.machine)

    @property
    def is_on_one_machine(self) -> bool:
        """And is reached through that machine, so that nothing need listen on the network."""
        return self.local or (bool(self.machine) and self.nodes == 1)

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs

    def ranks_of(self, node: int) -> range:
        return range(node * self.procs, (node + 1) * self.procs)


@dataclass(frozen=True)
class Secrets:
    key: str = field(repr=False)
    env: dict[str, str] = field(repr=False)  # may hold tokens
    version: int = RECORD_VERSION


@dataclass(frozen=True)
class HubAddress:
    hosts: tuple[str, ...]  # best first
    port: int
    protocol: int = PROTOCOL_VERSION
    version: int = RECORD_VERSION


class NewerRecord(SpmdError):
    pass


def load(cls: type[T], text: str, whose: str = "An allocation's") -> T:
    fields = json.loads(text)
    if fields["version"] > (HOSTS_RECORD_VERSION if cls is Record else vars(cls)["version"]):
        raise NewerRecord(
            f"{whose} record has format {fields['version']}, which a newer jupyter_spmd "
            "wrote. Upgrade jupyter_spmd, or pass another state_dir=."
        )
    return from_fields(cls, fields)
