"""CPU time of 8 ranks that have a process group and nothing to do, with all that serves them."""

from __future__ import annotations

import time

import psutil

from ..arena import Arena
from ..processes import cpu_seconds, thread_seconds
from ..results import US, Row, verdict

_WINDOW_S = 4
_GLOO = "gloo_tcp_loop"


def measure(arena: Arena) -> list[Row]:
    row = Row(
        "Idle, 8 ranks and the kernel",
        "% of a core",
        (lambda row: verdict(row.median(US) < 1, f"{row.median(US):.2f}% (< 1%)"),),
        f"A sample is {_WINDOW_S} s, the same for all.",
    )
    rest = Row("The same, less gloo's own polling threads", row.unit)
    held = arena.held("idle", 8, [row, rest])
    for contender in held.values():
        contender.kernel.family.settle()
    for _ in arena.rounds(3):
        members = {name: contender.kernel.family.members() for name, contender in held.items()}
        began = time.monotonic()
        before = {name: _spent(processes) for name, processes in members.items()}
        time.sleep(_WINDOW_S)
        for name, processes in members.items():
            whole, gloo = (b - a for a, b in zip(before[name], _spent(processes), strict=True))
            row.add(name, 100 * whole / (seconds := time.monotonic() - began))
            rest.add(name, 100 * (whole - gloo) / seconds)
    return [row, rest]


def _spent(processes: set[psutil.Process]) -> tuple[float, float]:
    return cpu_seconds(processes), thread_seconds(processes, _GLOO)
