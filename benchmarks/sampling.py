"""What %spmd_profile costs a DDP step: `python -m benchmarks.sampling`.

One loop runs throughout, and turns with and without sampling alternate. There are two ranks, so
that each has a core.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from tests.harness.kernel import Notebook

PAIRS = 50
TURN_S = 1.5
SETTLE_S = 0.2  # in which the profile's own calls reach the ranks

LOOP = """%%spmd wait=false
import time, torch, torch.distributed as dist
dist.init_process_group()
layers = [each for _ in range(8) for each in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
opt, x, ends = torch.optim.SGD(model.parameters(), lr=0), torch.randn(256, 256), []
while True:
    model(x).square().mean().backward()
    opt.step(); opt.zero_grad()
    ends.append(time.time())
"""


def main() -> None:
    turns = []
    with tempfile.TemporaryDirectory() as home:
        notebook = Notebook(Path(home))
        try:
            notebook.run("%allocate procs=2 host=local")
            notebook.run(LOOP)
            notebook.run("%spmd at=step pass\n%spmd_profile 2s")
            for _ in range(PAIRS):
                began = time.time()
                time.sleep(TURN_S)
                notebook.run(f"%spmd_profile {TURN_S + SETTLE_S}")
                turns.append((began, began + TURN_S + SETTLE_S))
            notebook.run("%spmd_interrupt")
            ends = notebook.by_rank("ends")[0]
        finally:
            notebook.close()

    def step_time(start: float) -> float:
        within = [end for end in ends if start < end < start + TURN_S]
        return (within[-1] - within[0]) / (len(within) - 1)

    ratios = [step_time(on) / step_time(off) for off, on in turns]
    usual = statistics.median(step_time(off) for off, _ in turns)
    margin = 1.96 * statistics.stdev(ratios) / PAIRS**0.5
    print(f"A step takes {usual * 1000:.1f} ms.")
    print(f"sampled / not: {statistics.mean(ratios):.3f} ± {margin:.3f} (95%)")


if __name__ == "__main__":
    main()
