"""One fault in DDP training, again and again: `python -m benchmarks.healing`.

It sets the time to get control back against a restart's, and memory at the end against the start.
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
SET_UP = "%spmd dist.init_process_group(); run = Ddp(); run.train(1);"


def measure(notebook: Notebook, procs: int) -> None:
    began = time.monotonic()
    for cell in (f"%spmd_restart procs={procs}", WORKLOADS, SET_UP):
        notebook.run(cell)
    restart, seconds, memory = time.monotonic() - began, [], []
    for _ in range(FAULTS):
        began = time.monotonic()
        notebook.fail("%spmd Faults.arm(1, 'loss', 2); run.train(10**9)")
        seconds.append(time.monotonic() - began)
        memory.append(max(notebook.by_rank("resources()[2]")))
    heal = statistics.median(seconds)
    print(f"{procs} ranks")
    print(f"  healing / restart and set-up: {heal:.2f} s / {restart:.2f} s = {heal / restart:.2f}")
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
