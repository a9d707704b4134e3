"""A DDP script that saves a checkpoint when it is warned, and resumes from it."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.005)
parser.add_argument("--steps", type=int, default=320)
args = parser.parse_args()

warnings = []
for number in (signal.SIGUSR1, signal.SIGTERM):  # the time limit, and preemption
    signal.signal(number, lambda *_: warnings.append(True))

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)
rank = dist.get_rank()
say = print if rank == 0 else lambda _: None

torch.manual_seed(0)
model, last = torch.nn.Linear(16, 1).to(device), 0
checkpoint = Path(os.environ.get("SPMD_RUN_DIR", "."), "checkpoint.pt")
if checkpoint.exists():
    last, weights = torch.load(checkpoint, map_location=device)
    model.load_state_dict(weights)
    say(f"resumed at step {last}")
ddp = DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), lr=args.lr)

for step in range(last + 1, args.steps + 1):
    torch.manual_seed(step * dist.get_world_size() + rank)
    rows = torch.randn(32, 16, device=device)
    loss = (ddp(rows) - rows.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.1)  # stands for a large model
    if step % 80 == 0:
        say(f"step {step} loss={loss.item():.3f}")
    if step % 20 == 0:
        # The ranks hear the warning at different moments, and have to stop at the same step.
        dist.all_reduce(warned := torch.tensor(len(warnings), device=device))
        if warned:
            if rank == 0:
                torch.save((step, model.state_dict()), checkpoint)
            say(f"saved at step {step}")
            break
else:
    if rank == 0:
        torch.save((args.steps, model.state_dict()), checkpoint)
dist.destroy_process_group()
