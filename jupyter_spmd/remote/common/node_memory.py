"""How much more memory the job may take on this node, and files that live in it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import IO

import psutil

ALWAYS_FITS = 64 * 2**20


def room(agent: psutil.Process) -> int:
    env, free = os.environ, int(psutil.virtual_memory().available)
    per_cpu = int(env.get("SLURM_MEM_PER_CPU", 0)) * int(env.get("SLURM_CPUS_ON_NODE", 0))
    if not (granted := 2**20 * (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_cpu)):
        return free
    for process in agent.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            granted -= process.memory_full_info().pss
    return max(0, min(free, granted))


def memory_file(name: str) -> tuple[IO[bytes], str]:
    """It needs no disk, and goes with this process. Others of the node open it by the path."""
    if hasattr(os, "memfd_create"):
        file = open(os.memfd_create(name), "wb")  # noqa: SIM115 - the caller closes it
        return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"
    named = tempfile.NamedTemporaryFile("wb")  # noqa: SIM115 - the caller closes it
    return named, named.name
