"""The files in a batch job's run folder, beside those that `records` names."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from . import records

RUN_VERSION = 1
FOLDER_VARIABLE = "SPMD_RUN_DIR"

CODE = "code"
STARTS = "starts"  # how often the job has started
OUTCOME = "outcome"  # a state's value, once it will not run again
MEETING = "meeting"  # a folder of the latest start's, in which the nodes find each other
HEEDED = f"{MEETING}/heeded"  # the script had a handler for the warning


class Launcher(enum.Enum):
    TORCHRUN = "torchrun"
    SRUN = "srun"


@dataclass(frozen=True)
class RunRecord:
    id: str
    name: str
    title: str  # the script and its arguments, as they were given
    script: str  # a file or a module. It and the arguments are expansion templates.
    is_module: bool
    arguments: tuple[str, ...]
    source: str  # the folder that the snapshot was taken of; empty if there is none
    launcher: Launcher
    nodes: int
    procs: int
    requeue: int
    signal: str  # the warning, without SIG
    options: dict[str, str]
    cluster: str
    job: str = ""
    version: int = RUN_VERSION

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs


def load(text: str) -> RunRecord:
    return records.load(RunRecord, text, "A batch job's")
