"""Our restart of 8 ranks, against a new Python's `import torch`."""

from __future__ import annotations

import subprocess
import sys

from ..arena import Arena, make_ready, running, timed
from ..contenders import Contender, Spmd
from ..contenders.base import expect
from ..kernel import environment
from ..results import US, Ratio, Row

IMPORT = "`import torch`"
# Timed inside, so that neither Python's start nor its exit makes the target easier.
_IMPORT = "import time; t = time.perf_counter(); import torch; print(time.perf_counter() - t)"


def time_restart(contender: Contender) -> float:
    old = set(contender.values("os.getpid()"))
    contender.kernel.family.settle()
    seconds = timed(contender.restart, contender.all_reduce)
    contender.check_all_reduce()
    expect("a search for old ranks", old & set(contender.values("os.getpid()")), set())
    return seconds


def measure(arena: Arena) -> list[Row]:
    arena.clear()
    row = Row("Restart to the first all_reduce, 8 ranks", "s", (Ratio(IMPORT, at_most=0.5),))
    kinds = arena.kinds("restart", [row])
    row.absent |= {kind.name: "Its restart is measured on 4 ranks." for kind in kinds}
    if Spmd in kinds:
        del row.absent[US]
        with arena.turn(US, [row]), running(Spmd(8)) as ours:
            make_ready(ours)
            for _ in arena.rounds(5):
                row.add(US, time_restart(ours))
                ours.kernel.family.settle()
                command = [sys.executable, "-c", _IMPORT]
                row.add(IMPORT, float(subprocess.check_output(command, env=environment())))
    return [row]
