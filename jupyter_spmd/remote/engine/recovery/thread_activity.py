"""Telling a thread that waits for its peers from one that does its own work."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from pathlib import Path
from traceback import walk_stack

from ...common.stacks import current_frames
from ..distributed import op_counters

# Where NCCL connects, which it does by sleeping in a loop.
_CONNECTING = ("/torch/distributed/distributed_c10d.py", "/torch/_ops.py", op_counters.__file__)
_COMMUNICATION = re.compile(r"/torch/distributed/(distributed_c10d|checkpoint/)")


def communicating_threads() -> list[threading.Thread]:
    """Threads besides the main one that are in a collective or are saving a checkpoint."""
    with current_frames() as frames:
        return [
            thread
            for thread in threading.enumerate()
            if thread is not threading.main_thread()
            and (frame := frames.get(thread.ident or 0))
            and any(_COMMUNICATION.search(f.f_code.co_filename) for f, _ in walk_stack(frame))
        ]


def progress(thread: threading.Thread, waits_by_spinning: bool) -> int | None:
    """A number that stays the same while the thread waits on a lock. None if it is at work."""
    # After a fork, the main thread's native_id may still be the parent's.
    tid = os.getpid() if thread is threading.main_thread() else thread.native_id or 0
    state = ""
    with contextlib.suppress(OSError):
        state = Path(f"/proc/self/task/{tid}/wchan").read_text()
    with current_frames() as frames:
        if not (frame := frames.get(thread.ident or 0)):
            return None
    if "nanosleep" in state and not (
        waits_by_spinning and frame.f_code.co_filename.endswith(_CONNECTING)
    ):
        return None
    if waits_by_spinning or sys.platform != "linux":  # as CUDA does
        return hash((id(frame), frame.f_lasti))
    if state not in ("", "0") and "futex" not in state:
        return None
    # The kernel's clock of that thread's CPU time. Unlike pthread's, it is safe if it has ended.
    with contextlib.suppress(OSError):
        return time.clock_gettime_ns(~tid << 3 | 6)
    return None
