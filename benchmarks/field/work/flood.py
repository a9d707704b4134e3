"""100,000 printed lines from each of 4 ranks, all different, until the last that arrives."""

from __future__ import annotations

import re
import time

from ..arena import Arena
from ..contenders import Contender
from ..results import BEST_PEER, US, Ratio, Row, verdict

LINES = 100_000
_FLOOD = f"for step in range({LINES}): print(f'rank {{rank}} step {{step}} done')"
_LINE = re.compile(r"rank \d step \d+ done")
_STRAGGLERS_S = 2


def measure(arena: Arena) -> list[Row]:
    seconds = Row(
        f"{LINES:,} lines from each rank",
        "s",
        (Ratio(BEST_PEER, at_most=1),),
        "Our cell shows the merged start and end, and our lines are counted in "
        "`Allocation.output()`, which is not timed. The peers send theirs to the front end.",
    )
    rows = [seconds, lost := Row("The same, lines lost or torn", "lines", (_none_lost,))]
    held = arena.held("flood", 4, rows)
    for _ in arena.rounds(3):
        for name in arena.turns(arena.contested(held, [seconds]), rows):
            with arena.turn(name, rows):
                taken, arrived = _flood(held[name])
                seconds.add(name, taken)
                lost.add(name, 4 * LINES - arrived)
    return rows


def _flood(contender: Contender) -> tuple[float, int]:
    began = time.perf_counter()
    output = contender.run(_FLOOD)
    ended = time.perf_counter()
    while contender.late_lines and contender.kernel.late_output(output, _STRAGGLERS_S):
        ended = time.perf_counter()
    arrived = len(set(_LINE.findall(contender.printed(output))))
    contender.tidy()
    contender.kernel.family.settle()
    return ended - began, arrived


def _none_lost(row: Row) -> str:
    most = max(row.samples[US])
    return verdict(most == 0, f"at most {most:.0f} (0)")
