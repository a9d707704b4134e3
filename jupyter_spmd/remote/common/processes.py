"""Starting our own processes, and ending all that descend from them. Never by name."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from ..paths import BUNDLE

_PR_SET_CHILD_SUBREAPER = 36
_TERM_GRACE_S = 1.0
_KILL_GRACE_S = 5.0  # a process in an uninterruptible wait may outlast even SIGKILL
_collector = threading.RLock()


def command(role: str, *arguments: object) -> list[str]:
    return [sys.executable, BUNDLE, role, *map(str, arguments)]


def adopt_orphans() -> None:
    """Keep daemons that the ranks start among our descendants, where clean-up finds them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def return_free_memory() -> None:
    """glibc keeps what was freed in the middle of its heaps, such as old groups' buffers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """Threads take turns, or the first to leave would switch the collector on under another."""
    with _collector:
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


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def end_descendants() -> None:
    # Polls, because most of these are not our children and cannot be waited for.
    for number, grace in ((signal.SIGTERM, _TERM_GRACE_S), (signal.SIGKILL, _KILL_GRACE_S)):
        deadline = time.monotonic() + grace
        signalled: set[int] = set()
        while (left := _descendants()) and time.monotonic() < deadline:
            for pid in left - signalled:
                send_signal(pid, number)
            signalled |= left
            time.sleep(0.02)


def _descendants() -> set[int]:
    import psutil  # only now, as the agent's start waits for this module

    living = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it ended meanwhile
            living |= {process.pid} if process.status() != psutil.STATUS_ZOMBIE else set()
    return living


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    hint = " (often for running out of memory)" if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
