"""Ten times the usual lines, tensor bytes and cells: the time, and each process's memory."""

import time
from pathlib import Path

from .notebook import open_notebook
from .tables import print_table, seconds, size

_LINES = 100_000
_TENSOR_MB = 100
_CELLS = 1_000
_ROLES = ("kernel", "hub", "agent", "rank")


def _status(process, name):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def _with_peaks(notebook, roles, code, expect=""):
    """The time, and by how much the RSS of each role rose at most."""
    before = {}
    for process in (each for role in _ROLES for each in roles[role]):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # which resets its peak
        before[process] = _status(process, "VmRSS")
    taken = notebook.run(code, expect).seconds
    rises = (max(_status(each, "VmHWM") - before[each] for each in roles[role]) for role in _ROLES)
    return taken, [size(max(0, rise)) for rise in rises]


def sizes():
    rows = []

    def compare(titles, measure):
        (usual, peaks), (larger, larger_peaks) = measure(1), measure(10)
        rows.append([titles(1), seconds(usual), "", *peaks])
        rows.append([titles(10), seconds(larger), f"{larger / usual:.1f}", *larger_peaks])

    def flood(times):
        code = f"%%spmd\nfor n in range({times * _LINES}): print('line', n)"
        return _with_peaks(notebook, roles, code, f"line {times * _LINES - 1}")

    def pull(times):
        notebook.run(f"x = None\n%spmd ranks=0 x = torch.ones({times * _TENSOR_MB * 250_000})")
        return _with_peaks(notebook, roles, "x = jupyter_spmd.current().pull('x', rank=0)")

    with open_notebook() as notebook:
        notebook.allocate(2, 2)
        notebook.run("import anywidget, torch\n%spmd import torch")
        roles = notebook.processes()
        compare(lambda times: f"{times * _LINES:,} lines from each of 4 ranks", flood)
        compare(lambda times: f"A pull of {times * _TENSOR_MB:,} MB", pull)
    print_table(
        "Ten times the size, and by how much memory rose at its peak",
        ["Work", "Time", "Ratio", *(f"Rise of RSS: {role}" for role in _ROLES)],
        rows,
    )


def _run_cells(notebook, prefix, processes):
    """The time and the largest RSS of each role, after the usual cells and after all."""
    marks, began = [], time.perf_counter()
    for cell in range(1, 10 * _CELLS + 1):
        notebook.run(f"{prefix}x = {cell}; print('cell', x)", f"cell {cell}")
        if cell in (_CELLS, 10 * _CELLS):
            memory = {r: max(p.memory_info().rss for p in each) for r, each in processes.items()}
            marks.append((time.perf_counter() - began, memory))
    return marks


def cells():
    with open_notebook() as notebook:
        notebook.allocate(2, 1)
        roles = notebook.processes()
        del roles["shell"]
        (usual, early), (larger, late) = _run_cells(notebook, "%%spmd\n", roles)
        # IPython keeps each cell's source, whoever runs it.
        plain = {"kernel, over as many plain cells": roles["kernel"]}
        (_, plain_early), (_, plain_late) = _run_cells(notebook, "", plain)
    early, late = early | plain_early, late | plain_late
    print_table(
        "Ten times the cells, each with a line of output, on 2 nodes of one rank",
        ["", f"After {_CELLS:,}", f"After {10 * _CELLS:,}", "Change"],
        [
            ["Time", seconds(usual), seconds(larger), f"{larger / usual:.1f} times"],
            *(
                [
                    f"RSS: {r}",
                    size(early[r]),
                    size(late[r]),
                    f"{(late[r] - early[r]) / 1e6:+.1f} MB",
                ]
                for r in early
            ),
        ],
    )
