"""CPU time of 8 ranks that have a process group and nothing to do, with all that serves them."""

from __future__ import annotations

import time

from ..arena import Arena
from ..processes import cpu_seconds
from ..results import US, Row, verdict

_WINDOW_S = 4


def measure(arena: Arena) -> list[Row]:
    row = Row(
        "Idle, 8 ranks and the kernel",
        "% of a core",
        (lambda row: verdict(row.median(US) < 1, f"{row.median(US):.2f}% (< 1%)"),),
        f"A sample is {_WINDOW_S} s, the same for all.",
    )
    held = arena.held("idle", 8, [row])
    for contender in held.values():
        contender.kernel.family.settle()
    for _ in arena.rounds(3):
        members = {name: contender.kernel.family.members() for name, contender in held.items()}
        began = time.monotonic()
        before = {name: cpu_seconds(processes) for name, processes in members.items()}
        time.sleep(_WINDOW_S)
        for name, processes in members.items():
            row.add(
                name, 100 * (cpu_seconds(processes) - before[name]) / (time.monotonic() - began)
            )
    return [row]
