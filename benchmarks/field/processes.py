"""All the processes of one contender, also those that have left their parent."""

from __future__ import annotations

import contextlib
import signal
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

_MARK = "FIELD_BENCHMARK_MARK"
_CALM_S = 0.2
_CALM_SHARE = 0.15  # of a core
_LONGEST_SETTLING_S = 15


class Family:
    """Whatever was started with `env`, and its descendants."""

    def __init__(self) -> None:
        self.env = {_MARK: uuid.uuid4().hex}

    def members(self) -> set[psutil.Process]:
        found: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process not in found and process.environ().get(_MARK) == self.env[_MARK]:
                    found |= {process, *process.children(recursive=True)}
        return found

    def pss(self) -> dict[int, int]:
        """Bytes by process id."""
        sizes = {}
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes[process.pid] = process.memory_full_info().pss
        return sizes

    def settle(self) -> None:
        """Waits out work that goes on after a cell, which would slow the next contender."""
        deadline = time.monotonic() + _LONGEST_SETTLING_S
        while time.monotonic() < deadline:
            members = self.members()
            before = cpu_seconds(members)
            time.sleep(_CALM_S)
            if abs(cpu_seconds(members) - before) < _CALM_SHARE * _CALM_S:
                return

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        members = self.members()
        try:
            _send(members, signal.SIGSTOP)
            yield
        finally:
            _send(members, signal.SIGCONT)

    def kill(self) -> None:
        while members := self.members():
            _send(members, signal.SIGKILL)
            time.sleep(0.05)


def cpu_seconds(processes: set[psutil.Process]) -> float:
    """With the children that they have waited for."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            # Linux's id for a process's CPU clock, which is finer than the 10 ms of /proc.
            own = time.clock_gettime(~process.pid << 3 | 2)
            total += own + times.children_user + times.children_system
    return total


def thread_seconds(processes: set[psutil.Process], name: str) -> float:
    """The CPU time of their threads that have this name."""
    total = 0.0
    for thread in (each for p in processes for each in Path(f"/proc/{p.pid}/task").glob("*")):
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().strip() == name:
                total += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return total


def _send(processes: set[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
