"""Finding the script's processes, to pass a signal on to them."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


def children_of(parent: int) -> list[int]:
    return _processes()[0][parent]


def listeners(ancestor: int, number: int) -> Iterator[int]:
    """Those with a handler, but not their children, such as a forked DataLoader worker."""
    children, handled = _processes()
    family = children[ancestor]
    for pid in family:
        if handled[pid] >> (number - 1) & 1:
            yield pid
        else:
            family += children[pid]


def _processes() -> tuple[dict[int, list[int]], dict[int, int]]:
    """By pid: the children, and the mask of the signals that have a handler."""
    children, handled = defaultdict(list), {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # it has ended, or is hidden from this user
            lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
            status = dict(line.partition(b":")[::2] for line in lines)
            children[int(status[b"PPid"])].append(pid)
            handled[pid] = int(status[b"SigCgt"], 16)
    return children, handled
