"""Total PSS of 8 ranks after an all_reduce, with all that serves them."""

from __future__ import annotations

from ..arena import Arena, make_ready, running
from ..results import BEST_PEER, Ratio, Row


def measure(arena: Arena) -> list[Row]:
    arena.clear()  # PSS splits a shared page among its users, so each contender runs alone
    without = Row("Memory, 8 ranks: total PSS but the kernel's", "MB", (Ratio(BEST_PEER, 0.5),))
    rows = [without, whole := Row("The same, with the kernel's", "MB")]
    kinds = {kind.name: kind for kind in arena.kinds("memory", rows)}
    for _ in arena.rounds(1):
        for name in arena.turns(kinds, rows):
            with arena.turn(name, rows), running(kinds[name](8)) as contender:
                make_ready(contender)
                sizes = contender.kernel.family.pss()
                whole.add(name, sum(sizes.values()) / 1e6)
                without.add(name, (sum(sizes.values()) - sizes[contender.kernel.pid]) / 1e6)
    return rows
