"""A simulation of up to 4,096 ranks on 512 nodes. Only the engines are made up.

One machine does the work of every node here, so wall times say little about a cluster. The counts,
and the CPU times of the hub and the kernel, carry over.
"""

import statistics
import time
from typing import NamedTuple

import psutil

from .engines import FAILING_RANK, LINES
from .job import FILE_LIMIT, read_counts
from .notebook import cpu_seconds, open_notebook
from .tables import print_table, seconds, size

MORE_NODES = ((8, 8), (32, 8), (128, 8), (512, 8))
MORE_RANKS_PER_NODE = ((32, 2), (32, 8), (32, 32), (32, 128))
_REPEATS = 3
_STEPS = 5

EMPTY = "Empty cell"
SAME = f"{LINES} lines, the same on all ranks"
DIFFERING = f"{LINES} lines with differing numbers"
COLLECTIVE = "A collective"
TRAINING = f"{_STEPS} s of steps, a line each"


class Cost(NamedTuple):
    seconds: float
    hub_cpu: float
    kernel_cpu: float
    from_agents: int
    pages: int
    page_bytes: int
    other_bytes: int
    shown_bytes: int

    @property
    def all_bytes(self):
        return self.page_bytes + self.other_bytes


def _works(world):
    """By title: how often to repeat it, its code, and how to run and check that."""
    everyone, last = f"[0-{world - 1}]", f"step {LINES - 1}: loss"
    return {
        EMPTY: (_REPEATS, "%%spmd\nempty", {}),
        SAME: (_REPEATS, "%%spmd\nsame", {"expect": f"{everyone} {last}"}),
        DIFFERING: (1, "%%spmd\ndiffering", {"expect": last}),
        COLLECTIVE: (_REPEATS, "%%spmd\ncollective", {}),
        TRAINING: (1, f"%%spmd\ntrain NOW {_STEPS}", {"expect": f"{everyone} step {_STEPS}"}),
        "One rank fails, and the groups are checked": (
            1,
            "%%spmd\nfail",
            {"fails": True, "expect": f"[{FAILING_RANK}]"},
        ),
        "Interrupt": (
            1,
            "%%spmd\nhang",
            {"fails": True, "interrupt_when": lambda so_far: so_far.has_widget},
        ),
        "`%spmd_status`": (_REPEATS, "%spmd_status", {"expect": f"0-{world - 1}"}),
        "`%spmd_restart`": (1, "%spmd_restart", {}),
    }


def _cost(notebook, code, options):
    def read():
        counts = read_counts(notebook.state_dir)
        cpu = cpu_seconds(counts.hub_pid), cpu_seconds(notebook.pid)
        return *cpu, counts.from_agents, counts.pages, counts.page_bytes, counts.other_bytes

    before = read()
    outcome = notebook.run(code.replace("NOW", str(time.time())), **options)
    spent = (after - earlier for after, earlier in zip(read(), before, strict=True))
    return Cost(outcome.seconds, *spent, outcome.shown_bytes)


def _measure(notebook, nodes, procs):
    start = notebook.allocate(nodes, procs).seconds
    notebook.run("%%spmd\nempty")
    costs = {}
    for title, (repeats, code, options) in _works(nodes * procs).items():
        runs = [_cost(notebook, code, options) for _ in range(repeats)]
        costs[title] = Cost(*map(statistics.median, zip(*runs, strict=True)))
    hub = psutil.Process(read_counts(notebook.state_dir).hub_pid)
    whole = seconds(start), hub.num_fds(), size(hub.memory_info().rss)
    notebook.run("%deallocate")
    return costs, whole


def run():
    """Returns the costs by shape, and then by work."""
    costs, wholes = {}, {}
    with open_notebook() as notebook:
        notebook.run("from benchmarks.scale.job import simulating; simulating().start()")
        notebook.run("import anywidget")  # or the first widget would pay for that
        for shape in dict.fromkeys(MORE_NODES + MORE_RANKS_PER_NODE):
            costs[shape], wholes[shape] = _measure(notebook, *shape)
    for what, shapes in (("nodes", MORE_NODES), ("ranks on each node", MORE_RANKS_PER_NODE)):
        print_table(
            f"Simulation: more {what}",
            [
                *("Work", "Ranks", "Nodes", "Messages to the notebook", "Their bytes"),
                *("Status bytes", "To the browser", "Agents' messages"),
                *("Hub CPU", "Kernel CPU", "Wall"),
            ],
            [_row(title, *each, costs[each][title]) for title in _works(0) for each in shapes],
        )
    print_table(
        f"Simulation: the hub, under `ulimit -n {FILE_LIMIT}`",
        ["Ranks", "Nodes", "Start", "Open files", "RSS"],
        [[f"{nodes * procs:,}", nodes, *whole] for (nodes, procs), whole in wholes.items()],
    )
    return costs


def _row(title, nodes, procs, cost):
    sizes = map(size, (cost.page_bytes, cost.other_bytes, cost.shown_bytes))
    times = map(seconds, (cost.hub_cpu, cost.kernel_cpu, cost.seconds))
    return [title, f"{nodes * procs:,}", nodes, cost.pages, *sizes, f"{cost.from_agents:,}", *times]
