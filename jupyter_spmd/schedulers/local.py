"""Jobs on this machine: the same job script, run by bash."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time

import psutil

from ..protocol import records
from ..protocol.errors import SpmdError
from ..protocol.records import Record
from .base import JobState, Phase
from .job_script.allocation import Plan, start_in_background

MAX_LOCAL_NODES = 16  # each imports torch
MAX_LOCAL_RANKS = 512
_POLL_S = 0.02
_TERM_GRACE_S = 6  # longer than the agents take to end their ranks in good order


class LocalScheduler:
    def command(self, plan: Plan) -> list[str]:
        request = plan.request
        if request.container:
            raise SpmdError(
                "container= needs SLURM with the pyxis plugin. On this machine, give the "
                'container\'s own command as a prefix, such as wrap="apptainer exec --nv x.sif".'
            )
        if (
            request.nodes > MAX_LOCAL_NODES
            or request.nodes * request.ranks_per_node > MAX_LOCAL_RANKS
        ):
            raise SpmdError(
                f"One machine runs at most {MAX_LOCAL_NODES} nodes and {MAX_LOCAL_RANKS} ranks. "
                "Ask for fewer, or pass host= to use a cluster."
            )
        return ["bash", f"{plan.folder}/{records.SCRIPT}"]

    def submit(self, plan: Plan) -> str:
        """Through a shell that ends at once, since VS Code kills a kernel's descendants."""
        command = ["bash", "--norc", "-c", start_in_background(self.command(plan), plan.folder)]
        return subprocess.check_output(command, text=True, start_new_session=True).split()[-1]

    def on_first_node(self, record: Record, folder: str, command: str) -> str:
        return f"exec {command}"

    def state(self, record: Record) -> JobState:
        return JobState(Phase.RUNNING if _script_process(record) else Phase.ENDED)

    def jobs_named(self, prefix: str) -> list[str]:
        script = re.compile(rf"/allocations/{prefix}\w*/{records.SCRIPT}\Z")
        shells = (each for each in psutil.process_iter(["name"]) if each.info["name"] == "bash")
        found = []
        for process in shells:
            with contextlib.suppress(psutil.Error, OSError):
                # A subshell has the script's words too, but does not lead a process group.
                is_script = any(map(script.search, process.cmdline()))
                if is_script and os.getpgid(process.pid) == process.pid:
                    found.append(str(process.pid))
        return found

    def cancel(self, record: Record) -> None:
        if not (script := _script_process(record)):
            return
        family = [script]
        with contextlib.suppress(psutil.NoSuchProcess):
            family += script.children(recursive=True)
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
            deadline = time.monotonic() + _TERM_GRACE_S
            while (family := list(filter(_is_alive, family))) and time.monotonic() < deadline:
                time.sleep(_POLL_S)  # they are not our children


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _script_process(record: Record) -> psutil.Process | None:
    """The bash that runs this allocation's script, and not a stranger that has reused its pid."""
    script = f"{record.id}/{records.SCRIPT}"
    for pid in (
        [int(record.job)] if record.job else map(int, LocalScheduler().jobs_named(record.id))
    ):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if any(word.endswith(script) for word in process.cmdline()):
                return process
    return None
