"""Ending a process that has torch in it: quickly, without an abort, and leaving its stack."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import threading
import time
import weakref
from pathlib import Path
from typing import NoReturn

from ...common.stacks import DUMP_SIGNAL
from ..patches import Python
from . import stdio

_GLOO_PATIENCE_S = 10


def dump_stacks_to(fd: int) -> None:
    """On request, and as this process dies. It works while C code holds the GIL."""
    os.set_inheritable(fd, False)
    faulthandler.enable(fd)
    faulthandler.register(DUMP_SIGNAL, fd)
    faulthandler.register(signal.SIGTERM, fd, chain=True)
    exit_at_once, pid = os._exit, os.getpid()

    def dump_and_exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(fd)
        exit_at_once(status)

    Python.EXIT.replace(dump_and_exit)

    def in_child() -> None:  # such as a DataLoader's worker, whose stack is not the rank's
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.enable(2)

    os.register_at_fork(after_in_child=in_child)


def outlast_sigterm(fd: int, is_wanted: bool) -> None:
    """SLURM's may reach a rank before its last snapshot. A handler of the user's own stays."""
    faulthandler.register(signal.SIGTERM, fd, chain=not is_wanted)


def wait_for_gloos_workers() -> None:
    """One takes the GIL to drop a finished collective. If Python is ending by then, it aborts."""
    deadline, quiet_looks = time.monotonic() + _GLOO_PATIENCE_S, 0
    while quiet_looks < 2 and time.monotonic() < deadline:
        time.sleep(0.001)  # so that one that waits for the GIL shows as running
        busy = any(map(_is_busy_worker, Path("/proc/self/task").glob("*/stat")))
        quiet_looks = 0 if busy else quiet_looks + 1


def _is_busy_worker(stat: Path) -> bool:
    with contextlib.suppress(OSError):  # the thread has ended
        return b"(pt_gloo_runloop) R" in stat.read_bytes()
    return False


def keep_torchs_operators() -> None:
    """For a fork server: each of its children would unregister them, one by one, as it exits."""
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        _, function, *_ = finalizer.peek() or (None, None)
        if getattr(function, "__module__", "") == "torch.library":
            finalizer.atexit = False


def exit_quickly() -> NoReturn:
    """Leaves torch standing, as taking it apart is most of what a restart would wait for.

    Threads end, atexit handlers run, the variables are finalised and files are written out.
    """
    try:
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()  # IPython's deletes the variables
        gc.collect()
        stdio.flush()
        _finish_open_files()
        ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(0)


def _finish_open_files() -> None:
    """Those that modules hold. Text is written to bytes, and gzip's end to a plain file."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [each for each in objects if type(each) in kinds]
    texts = [file for file in files if isinstance(file, io.TextIOBase)]
    plain = [file for file in files if isinstance(file, io.BufferedWriter | io.BufferedRandom)]
    wrappers = [file for file in files if type(file).__module__ != "_io"]
    for file in (*texts, *wrappers, *plain):
        with contextlib.suppress(Exception):  # it is closed, or its disk is full
            if file.writable():
                file.close()
