"""A re-run of a short DDP script by %spmd_run, against torchrun: `scripts.py [RANKS] [RUNS]`."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from jupyter_client.manager import run_kernel

SCRIPT = """
import sys, torch, torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr={lr})
for _ in range(20):
    loss = model(torch.randn(32, 64)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if dist.get_rank() == 0:
    with open(sys.argv[1], "w") as file:
        print(loss.item(), file=file)
dist.destroy_process_group()
"""


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def main(ranks: int = 4, runs: int = 5) -> None:
    with tempfile.TemporaryDirectory() as name, run_kernel(cwd=name) as kernel:
        folder = Path(name)

        def run(code: str) -> None:
            reply = kernel.execute_interactive(code, output_hook=lambda _: None)
            if reply["content"]["status"] != "ok":
                sys.exit(reply["content"]["evalue"])

        def torchrun() -> None:
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            command = [*launcher, f"--nproc-per-node={ranks}", "train.py", "theirs"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)

        run(
            f"%load_ext jupyter_spmd\n%allocate procs={ranks} host=local state_dir='{folder}/state'"
        )
        ours, theirs = [], []
        try:
            for edit in range(1 + runs):  # interleaved, so that both meet the same noise
                (folder / "train.py").write_text(SCRIPT.format(lr=0.001 * (1 + edit)))
                ours.append(timed(lambda: run("%spmd_run train.py ours")))
                theirs.append(timed(torchrun))
                if (folder / "ours").read_text() != (folder / "theirs").read_text():
                    sys.exit("The losses differ.")
        finally:
            run("%deallocate")
    again, usual = statistics.median(ours[1:]), statistics.median(theirs[1:])
    print(f"{ranks} ranks, medians of {runs} edits; every loss equals torchrun's")
    print(f"torchrun: {usual:.2f} s")
    print(f"%spmd_run, first: {ours[0]:.2f} s, {usual / ours[0]:.1f} times as fast")
    print(f"%spmd_run, again: {again:.2f} s, {usual / again:.1f} times as fast")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
