"""A cell: a small model in each kind of parallelism, in which the tests plant bugs."""

# ruff: noqa: F821
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

WIDTH, HEAD = 16, 4


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, group):
        context.group = group
        return weight.view_as(weight)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone(), group=context.group)
        return gradient, None


class HeadNorm(nn.Module):
    """Under tensor parallelism each rank sees only its own heads, so the gradient needs a sum."""

    group = None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HEAD))

    def forward(self, x):
        weight = SumGradient.apply(self.weight, self.group) if self.group else self.weight
        heads = x.unflatten(-1, (-1, HEAD))
        return (heads * (heads.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight).flatten(-2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.q_norm, self.out = nn.Linear(WIDTH, WIDTH), HeadNorm(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.out(self.q_norm(self.q(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.head(self.blocks(x))


def build(kind, dtype=torch.float32, seed=0, reduces_norms=True, computes_in=None):
    """Sets `model`, `opt`, its single-process twin `plain`, and this rank's batch `x`."""
    global model, plain, opt, x, batch, mesh
    torch.manual_seed(seed)
    plain, batch = Net().to(device, dtype), torch.randn(16, WIDTH).to(device, dtype)
    model, x = copy.deepcopy(plain), batch.chunk(4)[rank]
    if kind == "ddp":
        model = DDP(model)
    elif kind == "fsdp":
        mesh = init_device_mesh(device.type, (4,), mesh_dim_names=("dp",))
    else:
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
        x = batch.chunk(2)[mesh["dp"].get_local_rank()]
        for block in model.blocks:
            parallelize_module(
                block, mesh["tp"], {"q": ColwiseParallel(), "out": RowwiseParallel()}
            )
            block.q_norm.group = mesh["tp"].get_group() if reduces_norms else None
    if kind != "ddp":
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(computes_in))
    opt = torch.optim.AdamW(model.parameters(), foreach=False)


def backward(net, inputs=None):
    net(x if inputs is None else inputs).float().square().mean().backward()


def train(steps):
    for _ in range(steps):
        backward(model)
        opt.step()
        opt.zero_grad()
