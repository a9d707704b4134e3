"""An empty cell on 8 ranks, from the front end's request to the kernel's going idle."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial

from ..arena import Arena, timed
from ..contenders import Monarch
from ..contenders.base import expect
from ..kernel import Kernel
from ..results import Ratio, Row

PLAIN = "a plain kernel"
_BLOCK = 20
_LONGEST_BLOCK_S = 0.25


def measure(arena: Arena) -> list[Row]:
    row = Row(
        "Empty cell, 8 ranks",
        "ms",
        (Ratio(PLAIN, at_most=2), Ratio(Monarch.name, at_most=1)),
        f"A sample is the median of up to {_BLOCK} cells in a row.",
    )
    held = arena.held("cell", 8, [row])
    with contextlib.closing(Kernel()) as plain:
        for _ in arena.rounds(15):
            for name in arena.turns([PLAIN, *held], [row]):
                with arena.turn(name, [row]):
                    if name == PLAIN:
                        row.add(name, _block(partial(plain.run, "pass")))
                    else:
                        held[name].tidy()
                        row.add(name, _block(partial(held[name].run, "pass")))
    for name in arena.turns(held, [row]):  # `pass` leaves no trace, so a like cell has to
        with arena.turn(name, [row]):
            held[name].run("cell_ran = True")
            expect("a cell", held[name].values("cell_ran"), [True] * 8)
    ratios = Row("The same, to a plain kernel's", "times", absent=row.absent, failed=row.failed)
    for name in row.samples.keys() - {PLAIN}:
        pairs = zip(row.samples[name], row.samples[PLAIN], strict=False)
        ratios.add(name, *(theirs / plain for theirs, plain in pairs))
    return [row, ratios]


def _block(cell: Callable[[], object]) -> float:
    seconds, deadline = [], time.monotonic() + _LONGEST_BLOCK_S
    while len(seconds) < _BLOCK and time.monotonic() < deadline:
        seconds.append(timed(cell))
    return statistics.median(seconds) * 1e3
