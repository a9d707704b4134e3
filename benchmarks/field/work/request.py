"""How many steps of a running DDP loop end between asking for `at=step` and being served."""

from __future__ import annotations

import random
import time

from ..arena import Arena
from ..contenders import Spmd
from ..contenders.base import expect
from ..results import US, Row, verdict
from .step import SET_UP

_LOOP = """%%spmd wait=false
ends, served = [], []
while True:
    step()
    ends.append(time.time())
"""
_ASK = """asked.append(time.time())
%spmd at=step served.append(len(ends))
"""


def measure(arena: Arena) -> list[Row]:
    row = Row("Steps that end before `at=step` is served", "steps", (_within_two,))
    with arena.narrowed((Spmd,), row, "It has no such request.") as alone:
        for ours in alone.held("request", 4, [row]).values():
            with alone.turn(US, [row]):
                ours.run(SET_UP)
                ours.kernel.run(f"import time\nasked = []\nget_ipython().run_cell({_LOOP!r});")
                chance = random.Random(0)
                for _ in arena.rounds(40):
                    time.sleep(chance.uniform(0.1, 0.3))
                    ours.kernel.run(_ASK)
                ours.kernel.run("%spmd_interrupt")
                ends, (served, *others) = ours.values("ends")[0], ours.values("served")
                expect("the steps of the other ranks", others, [served] * 3)
                for asked, step in zip(ours.kernel.evaluate("asked"), served, strict=True):
                    row.add(US, sum(end > asked for end in ends[:step]))
    return [row]


def _within_two(row: Row) -> str:
    steps = row.samples[US]
    prompt = sum(each <= 2 for each in steps)
    figure = f"{prompt} of {len(steps)} within 2 steps, and at most {max(steps)}"
    return verdict(prompt == len(steps), figure)
