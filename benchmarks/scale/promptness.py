"""How soon an interrupt and the status are answered, while the link is full."""

import statistics

from .notebook import open_notebook
from .tables import print_table, seconds

_REPEATS = 3
_FLOOD = "for n in range(10**9): print('line', n)"
_TENSOR = "torch.ones(250_000_000)"
_UNDER_WAY_S = {"flood": 1.5, "transfer": 0.25}

# The kernel is busy meanwhile, so a thread asks, as the side panel does.
_ASKER = """
import threading, time, torch

def ask_soon(delay):
    def ask():
        began = time.perf_counter()
        jupyter_spmd.current().status()
        answers.append(time.perf_counter() - began)
        print("answered", flush=True)
    threading.Timer(delay, ask).start()
"""
_WORKS = {
    "A flood from 4 ranks": (f"jupyter_spmd.current().run({_FLOOD!r})", "flood"),
    "A pull of 1 GB from each of 4 ranks": ("jupyter_spmd.current().pull('x')", "transfer"),
    "A push of 1 GB to 4 ranks": ("jupyter_spmd.current().push({'y': x})", "transfer"),
}


def _spread(times):
    return f"{seconds(statistics.median(times))} (at most {seconds(max(times))})"


def _measure(notebook, code, delay):
    """The interrupt follows the status, and fails the run unless the work was still going on."""
    notebook.run("answers = []")
    stops, next_cells = [], []
    for _ in range(_REPEATS):
        asking = f"ask_soon({delay})\n{code}"
        stopped = notebook.run(asking, fails=True, interrupt_when=lambda o: "answered" in o.text)
        stops.append(stopped.seconds)
        next_cells.append(notebook.run("%spmd pass").seconds)
    return map(_spread, (notebook.evaluate("answers"), stops, next_cells))


def run():
    with open_notebook() as notebook:
        notebook.allocate(2, 2)
        notebook.run(f"{_ASKER}\nx = {_TENSOR}\n%spmd import torch; x = {_TENSOR}")
        idle = [notebook.run("%spmd_status").seconds for _ in range(_REPEATS)]
        rows = [["Nothing", _spread(idle), "", ""]]
        for title, (code, kind) in _WORKS.items():
            rows.append([title, *_measure(notebook, code, _UNDER_WAY_S[kind])])
        notebook.run(f"%%spmd wait=false\n{_FLOOD}")
        asked = [notebook.run("%spmd_status", "running").seconds for _ in range(_REPEATS)]
        stopped = notebook.run("%spmd_interrupt").seconds
        following = notebook.run("%spmd pass").seconds
        rows.append(
            ["A flood in the background", _spread(asked), *map(seconds, (stopped, following))]
        )
    print_table("Answers under load", ["During", "Status", "Interrupt", "The next cell"], rows)
