"""What %spmd_keep costs a loop, and how soon it goes on: `python -m benchmarks.snapshots`.

The state is an FSDP2 model with its AdamW, 1 GB in all, on 4 local ranks.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.harness.kernel import Notebook

PAUSES = 12
WARM_UP = 3  # until each slot has its pages
KILLS = 3
SNAPSHOTS = 100

SET_UP = """
import os, pathlib, time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
dist.init_process_group()
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(20)))
for part in (*model, model):
    fully_shard(part)
model.to_empty(device="cpu")
for layer in model:
    torch.nn.init.uniform_(layer.weight.to_local().detach(), -0.02, 0.02)
opt, step = torch.optim.AdamW(model.parameters()), 0

def note(event):
    pathlib.Path(f"{event}-{dist.get_rank()}").write_text(str(time.time()))

def train(until, kill_at=None):
    global step
    while step < until:
        if step == kill_at and dist.get_rank() == 2:
            note("killed"); os.kill(os.getpid(), 9)
        note("began")
        model(torch.ones(1, 2048)).square().mean().backward()
        opt.step(); opt.zero_grad(); step += 1
        note("ended")
"""
# Each is timed on all ranks at once, with nothing being written meanwhile.
PAUSES_CELL = f"""%%spmd
def timed(work):
    dist.barrier()
    began = time.perf_counter()
    result = work()
    seconds = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item(), result

state = {{"model": model.state_dict(), "opt": opt.state_dict()}}
tensors = [t for p in model.parameters() for t in (p.detach(), *opt.state[p].values())]
pairs = [(t.to_local().clone(), t.to_local()) for t in tensors if t.ndim]
saving, rounds = dist.new_group(), []
for _ in range({WARM_UP + PAUSES}):
    before = set(pathlib.Path("kept").glob("step-*"))
    ours, _ = timed(spmd_step)
    while set(pathlib.Path("kept").glob("step-*")) <= before:
        time.sleep(0.1)
    time.sleep(1)  # for the old one's removal
    copy, _ = timed(lambda: [kept.copy_(live) for kept, live in pairs])
    theirs, saved = timed(lambda: dcp.async_save(state, checkpoint_id="dcp", process_group=saving))
    saved.result()
    rounds.append((ours, copy, theirs))
size = world_size * sum(live.nbytes for _, live in pairs)
del state, tensors, pairs
"""
UNDER_TORCHRUN = """
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
if os.path.exists("checkpoint"):
    state = dict(zip(("model", "opt"), get_state_dict(model, opt)))
    dcp.load(state, checkpoint_id="checkpoint")
    set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])
    train(1)
else:
    train(1)
    dcp.save(dict(zip(("model", "opt"), get_state_dict(model, opt))), checkpoint_id="checkpoint")
    train(2, kill_at=1)
"""
# torchrun's store outlasts a restart, and the keys of the first start would mislead the second.
OWN_KEYS = """store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group(store=store, rank=rank, world_size=size)"""


def pauses(notebook: Notebook) -> None:
    notebook.run("%spmd_keep model opt step steps=1 dir=kept\n%spmd_keep now")
    cell = notebook.start(PAUSES_CELL)
    while not cell.ends_within(60):
        pass
    assert not cell.error, cell.error
    rounds, size = notebook.by_rank("rounds, size")[0]
    ours, copy, theirs = zip(*rounds[WARM_UP:], strict=True)
    print(f"{size / 1e9:.2f} GB. The first pause into a new slot took {rounds[0][0]:.2f} s.")
    for name, others in (("a plain copy", copy), ("dcp.async_save", theirs)):
        low, middle, high = statistics.quantiles(a / b for a, b in zip(ours, others, strict=True))
        times = " / ".join(f"{statistics.median(each):.3f} s" for each in (ours, others))
        print(f"pause / {name}: {times} = {middle:.2f} (quartiles {low:.2f} and {high:.2f})")


def memory(notebook: Notebook) -> None:
    """The ranks map all of their slots, so those are counted. The writer is left to finish."""
    job, totals = psutil.Process(int(notebook.value("jupyter_spmd.current().job"))), []
    for count in (10, SNAPSHOTS - 10):
        notebook.run(f"%spmd for _ in range({count}): spmd_step()\n%spmd_keep now")
        totals.append(sum(each.memory_full_info().pss for each in job.children(recursive=True)))
    early, late = (f"{total / 1e9:.2f} GB" for total in totals)
    print(f"memory after {SNAPSHOTS} / after 10: {late} / {early} = {totals[1] / totals[0]:.3f}")


def since_the_kill(folder: Path) -> tuple[float, float]:
    """To when all ranks had begun their next step, and had ended it."""
    killed, began, ended = (
        max(float(file.read_text()) for file in folder.glob(f"{event}-*"))
        for event in ("killed", "began", "ended")
    )
    return began - killed, ended - killed


def resumed(notebook: Notebook) -> tuple[float, float]:
    notebook.run("%spmd_keep model opt step every=1h dir=kept\n%spmd_keep now")
    notebook.fail("%spmd train(step + 1, kill_at=step)")
    notebook.run("%spmd_resume\n%spmd train(step + 1)\n%spmd_keep now")
    return since_the_kill(notebook.home)


def restarted() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        script = SET_UP.replace("dist.init_process_group()", OWN_KEYS) + UNDER_TORCHRUN
        Path(folder, "train.py").write_text(script)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = [*torchrun, "--nproc-per-node=4", "--max-restarts=1", "train.py"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return since_the_kill(Path(folder))


def kills(notebook: Notebook) -> None:
    turns = [(resumed(notebook), restarted()) for _ in range(KILLS)]
    for at, what in enumerate(("start", "end")):
        ours, theirs = (statistics.median(t[at] for t in each) for each in zip(*turns, strict=True))
        print(
            f"from a kill to the next step's {what}, torchrun / %spmd_resume: "
            f"{theirs:.1f} s / {ours:.1f} s = {theirs / ours:.1f}"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        notebook = Notebook(Path(home))
        try:
            notebook.run("%allocate procs=4 host=local")
            notebook.run(f"%%spmd setup{SET_UP}")
            notebook.run("%spmd train(2)")
            for measure in (pauses, memory, kills):
                measure(notebook)
        finally:
            notebook.close()


if __name__ == "__main__":
    main()
