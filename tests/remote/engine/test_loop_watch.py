"""Where a loop is held after its step. Bytecode differs between Pythons, so each is tried."""

import textwrap

import pytest

WATCH = """%%spmd
import sys
from jupyter_spmd.remote.engine.runtime.loop_watch import LoopWatch
done, held = [], []
class Optimizer: pass
def arrive(frame):
    held.append((frame.f_locals.get("n"), "".join(done)))
watch = LoopWatch(arrive, lambda value: isinstance(value, Optimizer))
def step():
    done.append("s")
    held or watch.begin(sys._getframe())
def schedule(): done.append("+")
def loader():
    for _ in range(3):
        done.append("b")
        yield object()
"""
LONG = "; ".join(["x = [n]"] * 200)
# The loop, and then its `n` and what it has done when it is held: batches, steps and schedules.
LOOPS = {
    "counted": ("for n in range(3):\n    step()\n    schedule()", 1, "s+"),
    "on one line": ("for n in range(3): step(); schedule()", 1, "s+"),
    "long": (f"for n in range(3):\n    step()\n    {LONG}\n    schedule()", 1, "s+"),
    "loader": ("for batch in loader():\n    step()\n    schedule()", None, "bs+"),
    "enumerated": ("for n, batch in enumerate(loader()):\n    step()", 0, "bs"),
    "while": ("n = 0\nwhile n < 3:\n    step()\n    n += 1", 1, "s"),
    "continue": ("for n in range(3):\n    step()\n    if n < 2: continue\n    schedule()", 1, "s"),
    "accumulating": ("for n in range(9):\n    if n % 3 == 2: step(); schedule()", 3, "s+"),
    "inner loop": ("for n in range(3):\n    step()\n    for _ in 'ab': schedule()", 1, "s++"),
    "optimizers": (
        "for n in range(3):\n    for each in (Optimizer(), Optimizer()): step()\n    schedule()",
        1,
        "ss+",
    ),
    "epochs": ("for n in range(3):\n    for _ in [0]: step()\n    schedule()", 1, "s+"),
    "handled": (
        "for n in range(3):\n    try: step(); 1 / 0\n    except Exception: schedule()",
        1,
        "s+",
    ),
    "handled early": (
        "for n in range(3):\n    try: step(); 1 / 0\n    except Exception: pass\n    schedule()",
        1,
        "s+",
    ),
    "last step": ("for n in range(1): step(); schedule()\ndone.append('after')", 0, "s+"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_it_is_held_between_the_schedule_and_the_next_batch(each_python, name):
    loop, *expected = LOOPS[name]
    for code in (loop, f"def train():\n{textwrap.indent(loop, '    ')}\ntrain()"):
        each_python.run(WATCH + "globals().pop('n', None);")
        each_python.run(f"%%spmd\n{code}")
        assert each_python.by_rank("held[0], sys.gettrace()") == [(tuple(expected), None)]
