"""From a started kernel to the first all_reduce on 4 ranks, and the same for a restart."""

from __future__ import annotations

from ..arena import Arena, running, timed
from ..results import BEST_PEER, Ratio, Row
from .restart import time_restart


def measure(arena: Arena) -> list[Row]:
    arena.clear()
    start = Row("Start to the first all_reduce", "s", (Ratio(BEST_PEER, at_most=0.7),))
    restart = Row("Restart to the first all_reduce", "s", (Ratio(BEST_PEER, at_most=0.2),))
    rows = [restart, start]
    kinds = {kind.name: kind for kind in arena.kinds("start", rows)}
    for _ in arena.rounds(3):
        for name in arena.turns(arena.contested(kinds, rows), [start]):
            with arena.turn(name, rows), running(kinds[name](4)) as contender:
                seconds = timed(contender.start, contender.all_reduce)
                contender.check_all_reduce()
                start.add(name, seconds)
                if name not in restart.failed:
                    with arena.turn(name, [restart]):
                        restart.add(name, time_restart(contender))
    return [start, restart]
