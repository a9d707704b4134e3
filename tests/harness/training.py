"""A small training run that has all kinds of state, as the cells that a user would write."""

import re

from .waiting import eventually

SPREADS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)",
    "fsdp": """
mesh = init_device_mesh(device.type, (world_size,))
for part in (model[0], model[3], model):
    fully_shard(part, mesh=mesh)""",
    "fsdp_with_tp": """
mesh = init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
data_rank = rank // 2""",
}

_SETUP = """%%spmd setup
import os, random, time, torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

class Loader:
    def __init__(self):
        self.position = 0
    def __next__(self):
        self.position += 1
        generator = torch.Generator().manual_seed(100 * self.position + data_rank)
        return torch.randn(6, 8, generator=generator).to(device)
    def state_dict(self):
        return {"position": self.position}
    def load_state_dict(self, state):
        self.position = state["position"]

def whole_state():
    kept = [each for p in model.parameters() for each in (p, *opt.state.get(p, {}).values())]
    wholes = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in kept]
    return [each.tolist() for each in wholes], sched.get_last_lr(), loader.position, step

dist.init_process_group(BINDING)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Dropout(0.3), nn.Linear(WIDTH, 8))
model, data_rank = model.to(device), rank
SPREAD
torch.manual_seed(1 + data_rank); random.seed(data_rank)
opt = torch.optim.AdamW(model.parameters(), lr=0.02)
sched = torch.optim.lr_scheduler.MultiStepLR(opt, [3, 7], 0.5)
loader, step, losses = Loader(), 0, []
"""
KEEP = "%spmd_keep model opt sched loader step losses"


def setup(spread="ddp", width=12, is_bound=False):
    text = _SETUP.replace("SPREAD", SPREADS[spread]).replace("WIDTH", str(width))
    return text.replace("BINDING", "device_id=device" * is_bound)


def loop(until, before="pass", options=""):
    """`before` is a line that runs at the start of each step."""
    return f"""%%spmd {options}
for step in range(step, {until}):
    {before}
    batch = next(loader)
    loss = (model(batch) - batch.flip(1) * random.random()).square().mean()
    loss.backward()
    opt.step(); opt.zero_grad(); sched.step()
    losses.append(loss.item())
"""


def kill(rank, step):
    return f"if (rank, step) == ({rank}, {step}): os.kill(os.getpid(), 9)"


def state(notebook):
    return notebook.by_rank("whole_state()")


def newest_step(notebook):
    found = re.search(r"Newest snapshot: step ([\d,]+)", notebook.run("%spmd_status").text)
    return found and int(found[1].replace(",", ""))


def steps_on_disk(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.rglob("step-*"))


def written(folder, step):
    """Waits for the snapshot of that step, and returns its folder."""
    return eventually(lambda: next(folder.rglob(f"step-{step}-*"), None))
