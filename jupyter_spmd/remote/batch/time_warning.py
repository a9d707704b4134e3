"""Passing the time limit's warning to the processes that have a handler for it, and no others."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


def listeners(ancestor: int, number: int) -> Iterator[int]:
    """Not the children of one: a forked DataLoader worker would save a checkpoint of its own."""
    children, catching = defaultdict(list), set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it has ended, or is hidden from this user
            lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
            status = dict(line.partition(b":")[::2] for line in lines)
            children[int(status[b"PPid"])].append(pid)
            if int(status[b"SigCgt"], 16) >> (number - 1) & 1:
                catching.add(pid)
    family = children[ancestor]
    for pid in family:
        if pid in catching:
            yield pid
        else:
            family += children[pid]
