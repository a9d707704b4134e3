"""One of srun's tasks: it starts torchrun or one rank, and waits. One thread, with signals."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ...protocol import batch_records, records
from ...protocol.batch_records import Launcher, RunRecord
from ...protocol.errors import SpmdError
from ...protocol.expansion import expand
from ..common import network
from ..common.environment import inherit
from ..common.processes import send_signal
from . import imports, rank, rendezvous, script_processes
from .failure import ending, fail

_LATE_HANDLER_GAP_S = 1.0
_SIGNAL_LAG_S = 2.0  # where SLURM signals each process, the child's may come before our own
_ACCELERATORS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dri/renderD128", "/dev/accel", "/dev/accel0")


def main(run_folder: str, node: str) -> None:
    folder = Path(run_folder)
    names = (folder / records.NODES).read_text().split()
    try:
        _Task(folder, names, int(node)).run()
    except SpmdError as error:
        fail(folder, names[int(node)], str(error), 1)


class _Task:
    """Owns the child process, and knows which signals it has been sent."""

    def __init__(self, folder: Path, names: list[str], node: int) -> None:
        self._folder, self._names, self._node = folder, names, node
        self._record = rank.read_record(folder)
        self._is_rank = self._record.launcher is Launcher.SRUN
        self._warned: set[int] = set()
        self._is_stopped = False
        self._child: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        # The job script's sign that time is running out, as it harms no process that it reaches.
        signal.signal(signal.SIGURG, self._begin_warning)
        env = self._environment()
        if not (self._record.is_module or os.path.exists(file := expand(self._record.script, env))):
            raise SpmdError(f"there is no script {file}, seen from {os.getcwd()}.")
        ours, name = [sys.executable, os.path.dirname(__file__)], self._names[self._node]
        command = [*ours, "rank", str(self._folder)]
        if not self._is_rank:
            flags = _torchrun_flags(self._record, self._node, env)
            command = [*ours, "torchrun", str(self._folder), name, *flags, *command]
        # The script may need until the SIGKILL to save its work.
        signal.signal(signal.SIGTERM, self._pass_on_stop)
        self._child = subprocess.Popen(command, env=env)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # only now, so that the child ignores them
            signal.signal(number, self._pass_on)
        status = self._child.wait()
        signal.setitimer(signal.ITIMER_REAL, 0)
        if status == -signal.SIGTERM and not self._is_stopped:
            time.sleep(_SIGNAL_LAG_S)
        if status and not self._warned:  # else srun would kill ranks that are still saving
            who = f"rank {env['RANK']}" if self._is_rank else "torchrun"
            fail(self._folder, name, "" if self._is_stopped else ending(who, status), status)

    def _pass_on_stop(self, number: int, _: object) -> None:
        """Under proctrack/cgroup, SLURM signals only this process.

        It goes past torchrun, which would kill the ranks after 30 s however long SLURM waits.
        """
        if self._child and not self._is_stopped:
            self._is_stopped = True
            ranks = [] if self._is_rank else script_processes.children_of(self._child.pid)
            for pid in ranks or [self._child.pid]:
                send_signal(pid, number)

    def _pass_on(self, number: int, _: object) -> None:
        for pid in self._listeners(number):
            send_signal(pid, number)

    def _listeners(self, number: int) -> set[int]:
        if not self._child:
            return set()
        ancestor = os.getpid() if self._is_rank else self._child.pid
        return set(script_processes.listeners(ancestor, number))

    def _environment(self) -> dict[str, str]:
        record, folder = self._record, self._folder
        env = inherit(os.environ, sys.executable)
        env[batch_records.FOLDER_VARIABLE] = str(folder)
        if record.procs > 1:
            env.setdefault("OMP_NUM_THREADS", "1")
        if record.world_size > 1 and not any(map(os.path.exists, _ACCELERATORS)):
            env.setdefault("ACCELERATE_USE_CPU", "true")  # or each rank would train alone
        if self._is_rank:
            env |= _rank_variables(record, self._node, env)
        env |= rank.requested(folder, env, of_the_rank=False)
        if record.source:
            given = env.get("PYTHONPATH", "")
            if path := imports.python_path(folder / batch_records.CODE, record.source, given):
                env["PYTHONPATH"] = path
        place, is_leader = folder / batch_records.MEETING, env.get("LOCAL_RANK", "0") == "0"
        if is_leader and self._node == 0:
            address, port = rendezvous.host(place, self._names, env.get("MASTER_ADDR"))
        else:
            address, port = rendezvous.join(place, self._names, self._node, is_leader)
        if interface := network.gloo_interface(address):
            env.setdefault("GLOO_SOCKET_IFNAME", interface)
        return env | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}

    def _begin_warning(self, *_: object) -> None:
        signal.signal(signal.SIGALRM, self._warn)
        signal.setitimer(signal.ITIMER_REAL, 1e-3, _LATE_HANDLER_GAP_S)

    def _warn(self, *_: object) -> None:
        number = signal.Signals[f"SIG{self._record.signal}"]
        for pid in self._listeners(number) - self._warned:
            (self._folder / batch_records.HEEDED).touch()
            self._warned.add(pid)
            send_signal(pid, number)


def _torchrun_flags(record: RunRecord, node: int, env: dict[str, str]) -> list[str]:
    return [
        f"--nnodes={record.nodes}",
        f"--nproc-per-node={record.procs}",
        f"--node-rank={node}",
        f"--master-addr={env['MASTER_ADDR']}",
        f"--master-port={env['MASTER_PORT']}",
        f"--rdzv-id={record.id}",
        "--no-python",
    ]


def _rank_variables(record: RunRecord, node: int, env: dict[str, str]) -> dict[str, str]:
    """What torch's `init_process_group` reads, so that its scripts run under srun too."""
    if "SLURM_PROCID" not in env:
        raise SpmdError("launcher=srun needs SLURM's variables, and wrap= has cleared them.")
    return {
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "GROUP_RANK": str(node),
        "WORLD_SIZE": str(record.world_size),
        "LOCAL_WORLD_SIZE": str(record.procs),
    }
