"""Starting our own processes, and ending all that descend from them. Never by name."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..paths import BUNDLE

_PR_SET_CHILD_SUBREAPER = 36
_TERM_GRACE_S = 1.0
_KILL_GRACE_S = 5.0  # a process in an uninterruptible wait may outlast even SIGKILL


class Process(NamedTuple):
    parent: int
    memory: int


def command(role: str, *arguments: object) -> list[str]:
    return [sys.executable, BUNDLE, role, *map(str, arguments)]


def adopt_orphans() -> None:
    """Keep daemons that the ranks start among our descendants, where clean-up finds them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_garbage_from_children() -> None:
    """A forked worker that collects an old process group crashes, as its threads are gone."""
    was_collecting: list[bool] = []

    def before() -> None:
        was_collecting.append(gc.isenabled())
        gc.disable()

    def after() -> None:
        if was_collecting.pop():
            gc.enable()

    os.register_at_fork(after_in_child=gc.freeze)
    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def living_processes(wanted: Collection[int] = ()) -> dict[int, Process]:
    """At least the `wanted` ones, or else all."""
    if sys.platform != "linux":
        listing = subprocess.check_output(["ps", "-Ao", "pid=,ppid=,rss=,state=,comm="], text=True)
        rows = (line.split(None, 4) for line in listing.splitlines())
        return {
            int(pid): Process(int(parent), int(memory) * 1024)
            for pid, parent, memory, state, name in rows
            if state[0] != "Z" and (int(parent), name) != (os.getpid(), "ps")
        }
    table = {}
    for pid in wanted or map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it ended meanwhile
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields and fields[0] != b"Z":
                table[pid] = Process(int(fields[1]), int(fields[21]) * os.sysconf("SC_PAGESIZE"))
    return table


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def end_descendants(spare: Collection[int] = ()) -> None:
    # Polls, because most of these are not our children and cannot be waited for.
    for number, grace in ((signal.SIGTERM, _TERM_GRACE_S), (signal.SIGKILL, _KILL_GRACE_S)):
        deadline = time.monotonic() + grace
        signalled: set[int] = set()
        while (left := _descendants() - set(spare)) and time.monotonic() < deadline:
            for pid in left - signalled:
                send_signal(pid, number)
            signalled |= left
            time.sleep(0.02)


def _descendants() -> set[int]:
    table = living_processes()
    found: set[int] = set()
    generation = {os.getpid()}
    while generation := {pid for pid, process in table.items() if process.parent in generation}:
        found |= generation
    return found


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    hint = " (often for running out of memory)" if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
