"""Ending a job whose first node has failed, and with it the hub and the job script.

With --no-kill, SLURM would hold the other nodes until the time limit.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import time

from ...protocol import records
from ..common.allocation_folder import Folder

_PATIENCE_S = 1800  # SLURM takes 5 minutes by default to give a node up
_GAP_S = 30


def end_if_first_node_failed(folder: Folder, hub: tuple[str, int]) -> None:
    """For an agent that has lost the hub. It may as well be the one that was cut off."""
    job, first = os.environ["SLURM_JOB_ID"], folder.node_names[0]
    deadline = time.monotonic() + _PATIENCE_S
    with contextlib.suppress(OSError):  # a container has no SLURM commands
        while time.monotonic() < deadline and not _answers(hub):
            with contextlib.suppress(subprocess.CalledProcessError):
                held = _run("squeue", "--noheader", f"--jobs={job}", "--format=%N")
                if held and first not in _run("scontrol", "show", "hostnames", *held):
                    folder.write(records.REASON, f"a node failed ({first})")
                    _run("scancel", job)
                    return
            time.sleep(_GAP_S)


def _answers(address: tuple[str, int]) -> bool:
    """A refusal shows as well that the node is there."""
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def _run(*command: str) -> list[str]:
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()
