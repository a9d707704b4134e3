"""Up to 256 real ranks on this machine, with few open files allowed."""

import statistics

from .job import FILE_LIMIT
from .notebook import cpu_seconds, open_notebook
from .tables import print_table, seconds, size

_NODES = 4
_RANKS = (24, 256)
_REPEATS = 9
_ALL_REDUCE = "x = torch.ones(1); dist.all_reduce(x); print('sum', int(x))"


def _measure(ranks):
    everyone = f"[0-{ranks - 1}]"
    with open_notebook(FILE_LIMIT) as notebook:

        def median(code, expect=""):
            runs = (notebook.run(f"%%spmd\n{code}", expect) for _ in range(_REPEATS))
            return statistics.median(outcome.seconds for outcome in runs)

        times = {"Start": notebook.allocate(_NODES, ranks // _NODES).seconds}
        roles = notebook.processes()
        hub_cpu = cpu_seconds(roles["hub"][0].pid)
        times["Empty cell"] = median("pass")
        times["The hub's CPU for that"] = (cpu_seconds(roles["hub"][0].pid) - hub_cpu) / _REPEATS
        times["A cell that prints 10 lines"] = median(
            "for n in range(10): print('line', n)", f"{everyone} line 9"
        )
        times["`init_process_group('gloo')`"] = notebook.run(
            "%%spmd\nimport torch, torch.distributed as dist\ndist.init_process_group('gloo')"
        ).seconds
        times["A cell with an `all_reduce`"] = median(_ALL_REDUCE, f"{everyone} sum {ranks}")
        times["`%spmd_status`"] = notebook.run("%spmd_status").seconds
        processes = [process for each in roles.values() for process in each]
        memory = sum(process.memory_full_info().pss for process in processes)
        files = max(process.num_fds() for process in processes)
        times["`%spmd_restart`"] = notebook.run("%spmd_restart").seconds
    figures = {title: (value, seconds(value)) for title, value in times.items()}
    return figures | {
        "Total PSS, with the kernel": (memory, size(memory)),
        "Most open files of any process": (files, files),
    }


def run():
    few, many = map(_measure, _RANKS)
    print_table(
        f"Real ranks on {_NODES} local nodes, under `ulimit -n {FILE_LIMIT}`",
        [
            "",
            *(f"{ranks} ranks" for ranks in _RANKS),
            f"Ratio (ranks: {_RANKS[1] / _RANKS[0]:.1f})",
        ],
        [[t, few[t][1], many[t][1], f"{many[t][0] / few[t][0]:.1f}"] for t in few],
    )
