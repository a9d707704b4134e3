"""One fault in DDP training, again and again: `python -m benchmarks.healing`.

It sets the time to get control back against a restart's and against that with a large heap, and
memory at the end against the start.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from tests.harness.kernel import Notebook
from tests.remote.engine.recovery.conftest import WORKLOADS

FAULTS = 40
WARM_UP = 5
OBJECTS = 5_000_000
SET_UP = "%spmd dist.init_process_group(); run = Ddp(); run.train(1);"


def fault(notebook: Notebook) -> float:
    began = time.monotonic()
    notebook.fail("%spmd Faults.arm(1, 'loss', 2); run.train(10**9)")
    notebook.run("%spmd pass")  # which lets go of the failure
    return time.monotonic() - began


def measure(notebook: Notebook, procs: int) -> None:
    began = time.monotonic()
    for cell in (f"%spmd_restart procs={procs}", WORKLOADS, SET_UP):
        notebook.run(cell)
    restart, seconds, memory = time.monotonic() - began, [], []
    for _ in range(FAULTS):
        seconds.append(fault(notebook))
        memory.append(max(notebook.by_rank("resources()[2]")))
    notebook.run(f"%spmd samples = [{{'tokens': [n]}} for n in range({OBJECTS // 2})]")
    heal, large = statistics.median(seconds), statistics.median(fault(notebook) for _ in range(9))
    print(f"{procs} ranks")
    print(f"  healing / restart and set-up: {heal:.2f} s / {restart:.2f} s = {heal / restart:.2f}")
    print(f"  with {OBJECTS:,} more objects / without: {large:.2f} s = {large / heal:.2f}")
    print(
        f"  memory after fault {FAULTS} / after {WARM_UP}: {memory[-1] / memory[WARM_UP - 1]:.3f}"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        notebook = Notebook(Path(home))
        try:
            notebook.run("%allocate procs=4 host=local")
            for procs in (2, 4):
                measure(notebook, procs)
        finally:
            notebook.close()


if __name__ == "__main__":
    main()
