"""What the step guard costs a DDP step on NCCL: `python -m benchmarks.step_guard [--width N]`.

It needs what the `gpu` tests need. On the simulated GPU it shows the host's share alone.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from tests.harness.devices import find_gpus
from tests.harness.kernel import Notebook

PAIRS = 20
SET_UP = """%%spmd
import os, time, torch, torch.distributed as dist
dist.init_process_group()
layers = (torch.nn.Linear({width}, {width}, device=device) for _ in range(4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones({width}, {width}, device=device)

def step_time(guard, steps=50):
    os.environ["JUPYTER_SPMD_STEP_GUARD"] = guard
    dist.barrier()
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps

step_time("on");
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, help="of the layers; 4,096, or 8 when simulated")
    width = parser.parse_args().width
    gpus = find_gpus() or sys.exit("There is no GPU. SPMD_TEST_TORCH=newest simulates them.")
    with tempfile.TemporaryDirectory() as home:
        notebook = Notebook(Path(home))
        try:
            notebook.run(f"%allocate host=local {gpus.options(procs=2)}")
            notebook.run(SET_UP.format(width=width or (8 if gpus.is_simulated else 4096)))
            pairs = [notebook.by_rank("step_time('on'), step_time('off')")[0] for _ in range(PAIRS)]
        finally:
            notebook.close()
    low, middle, high = statistics.quantiles([on / off for on, off in pairs])
    on, off = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"with the guard / without: {on:.2f} ms / {off:.2f} ms")
    print(f"ratio of {PAIRS} pairs: {middle:.3f} (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
