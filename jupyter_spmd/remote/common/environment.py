"""The environment variables of fork servers and ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from ...protocol.expansion import expand
from ...protocol.records import Record

# torch or its libraries read these once, as they load, which is before any cell runs.
READ_ON_IMPORT = (
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TORCH_CPP_LOG_LEVEL",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_LOGS",
)
# A container's hooks work these out from SLURM's tasks, of which we have one per node.
_SET_BY_HOOKS = re.compile(r"(LOCAL_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
_FOR_RECOVERY = {
    # By default, each of these has torch's watchdog kill a rank, and with it the variables.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After an error, the watchdog sleeps four times this long, and no collective can start.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    # Otherwise NCCL connects at each algorithm's first use, where it is not safe to abort.
    "NCCL_RUNTIME_CONNECT": "0",
}
_FOR_THE_RECORDER = {
    # The Flight Recorder says which collectives have finished, and torch 2.9 leaves it off.
    "TORCH_FR_BUFFER_SIZE": ("2000", "TORCH_NCCL_TRACE_BUFFER_SIZE"),
    # It would take a release for a failure, and write its record to a file.
    "TORCH_FR_DUMP_ON_TIMEOUT": ("0", "TORCH_NCCL_DUMP_ON_TIMEOUT"),
}
_JAX_PORTS = range(61001, 65536)  # above those that Linux hands out by itself


def other_active_environment() -> str:
    prefix = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or sys.prefix
    return "" if os.path.realpath(prefix) == os.path.realpath(sys.prefix) else prefix


def inherit(env: Mapping[str, str], python: str) -> dict[str, str]:
    """What a rank keeps of the job's environment."""
    kept = {name: value for name, value in env.items() if not _SET_BY_HOOKS.fullmatch(name)}
    # For `$USER` and `~` in `env`, where a container has cleared the environment.
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        kept = {"USER": account.pw_name, "HOME": account.pw_dir} | kept
    # So that `!pip` and `!python` mean the ranks' own, in a venv that nobody activated.
    path, programs = kept.get("PATH", os.defpath), os.path.dirname(python)
    if programs not in path.split(os.pathsep):
        kept["PATH"] = programs + os.pathsep + path
    return kept


@functools.cache
def _ip_address(host: str) -> str:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(host)
    return host


@dataclass(frozen=True)
class NodeEnvironment:
    record: Record
    node: int
    inherited: Mapping[str, str]
    requested: Mapping[str, str]  # the user's `env`, not yet expanded
    python: str

    def for_fork_server(self) -> dict[str, str]:
        return self._with_requested(self._base())

    def for_rank(self, rank: int, master: tuple[str, int], has_store: bool) -> dict[str, str]:
        base = self._jax(rank, master[1]) | self._base() | self._torchrun(rank, master, has_store)
        slurm = self._slurm(rank, master[0]) if self.record.has_slurm else {}
        return self._with_requested(base | slurm)

    def _with_requested(self, base: dict[str, str]) -> dict[str, str]:
        return base | {name: expand(value, base) for name, value in self.requested.items()}

    def _base(self) -> dict[str, str]:
        env = {
            "PYTHONUNBUFFERED": "1",  # as under torchrun; it also unbuffers C's stdio
            **_FOR_RECOVERY,
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            **inherit(self.inherited, self.python),
            "PAGER": "cat",
            "GIT_PAGER": "cat",
        }
        for name, (value, older_name) in _FOR_THE_RECORDER.items():
            if older_name not in {*env, *self.requested}:  # or the user's own would lose to ours
                env.setdefault(name, value)
        if (self.record.world_size if self.record.local else self.record.procs) > 1:
            env.setdefault("OMP_NUM_THREADS", "1")
        return env

    def _torchrun(self, rank: int, master: tuple[str, int], has_store: bool) -> dict[str, str]:
        record = self.record
        values = {
            "RANK": rank,
            "LOCAL_RANK": rank % record.procs,
            "GROUP_RANK": self.node,
            "ROLE_RANK": rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": record.world_size,
            "LOCAL_WORLD_SIZE": record.procs,
            "GROUP_WORLD_SIZE": record.nodes,
            "ROLE_WORLD_SIZE": record.world_size,
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_RUN_ID": record.id,
            "TORCHELASTIC_USE_AGENT_STORE": has_store,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
            # Empty makes torch's `@record` log the error, where a path would hide it in a file.
            "TORCHELASTIC_ERROR_FILE": "",
        }
        if "NODE_RANK" in self.inherited:  # torchrun leaves it out, but somebody here reads it
            values["NODE_RANK"] = self.node
        return {name: str(value) for name, value in values.items()}

    def _jax(self, rank: int, master_port: int) -> dict[str, str]:
        # JAX takes its port from the job's id, which a script's ranks share with the notebook's.
        env = {"JAX_COORDINATOR_PORT": str(_JAX_PORTS[master_port % len(_JAX_PORTS)])}
        # Left alone it takes GPU SLURM_LOCALID, however many or few there are for each rank.
        if gpus := self.record.gpus:
            each = max(1, gpus // self.record.procs)
            first = rank % self.record.procs * each % gpus
            env["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(first, first + each)))
        return env

    def _slurm(self, rank: int, master_addr: str) -> dict[str, str]:
        """srun started one task per node, but libraries that read these mean one per rank."""
        record = self.record
        per_node = f"{record.procs}(x{record.nodes})" if record.nodes > 1 else record.procs
        values = {
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank % record.procs,
            "SLURM_GTIDS": ",".join(map(str, record.ranks_of(self.node))),
            "SLURM_NODEID": self.node,
            # Scripts meet there, so it is the address that every node is known to reach.
            "SLURM_LAUNCH_NODE_IPADDR": _ip_address(master_addr),
            "SLURM_NTASKS": record.world_size,
            "SLURM_NPROCS": record.world_size,
            "SLURM_STEP_NUM_TASKS": record.world_size,
            "SLURM_NNODES": record.nodes,
            "SLURM_STEP_NUM_NODES": record.nodes,
            "SLURM_NTASKS_PER_NODE": record.procs,
            "SLURM_TASKS_PER_NODE": per_node,
            "SLURM_STEP_TASKS_PER_NODE": per_node,
            "SLURM_CPUS_PER_TASK": max(
                1, int(self.inherited.get("SLURM_CPUS_PER_TASK", 1)) // record.procs
            ),
        }
        return {name: str(value) for name, value in values.items()}
