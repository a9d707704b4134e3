"""Small, deterministic training runs for four ranks, with faults on demand. Sent as a cell."""

import contextlib
import functools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

WIDTH = 8
DEVICE = globals()["device"]  # which the ranks predefine
hook_group = functools.cache(dist.new_group)


class Faults:
    """Strikes once, on the `visit`-th pass of this rank through `moment` from now on."""

    moment, visit, strike = None, 0, None

    @classmethod
    def arm(cls, rank, moment, visit, strike=None):
        mine = rank == "all" or rank == dist.get_rank()
        cls.moment, cls.visit, cls.strike = moment if mine else None, visit, strike

    @classmethod
    @torch.compiler.disable
    def routes(cls, moment):
        if moment == cls.moment:
            cls.visit -= 1
            if cls.visit == 0:
                cls.moment = None
                if cls.strike:
                    return cls.strike()
                raise ValueError(f"injected in {moment}")


class Tripwire(nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        Faults.routes("forward")
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda _: Faults.routes("backward"))
        return x


def block():
    layers = nn.Linear(WIDTH, WIDTH), Tripwire(), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(*layers).to(DEVICE)


class Run:
    """Subclasses say how the model is spread over the ranks."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = self.spread(nn.Sequential(block(), block()))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.step, self.loss = 0, None

    def data_rank(self):
        return dist.get_rank()

    def batch(self):
        generator = torch.Generator().manual_seed(100 * self.step + self.data_rank())
        inputs = torch.randn(8, WIDTH, generator=generator).to(DEVICE, non_blocking=True)
        return inputs, inputs.flip(1)

    def backward(self, inputs, targets):
        loss = nn.functional.mse_loss(self.model(inputs), targets)
        Faults.routes("loss")
        loss.backward()
        return loss.detach()

    def train(self, steps):
        while self.step < steps:
            Faults.routes("start")
            self.optimizer.zero_grad()
            loss = self.backward(*self.batch())
            dist.all_reduce(loss)
            Faults.routes("step")
            self.update()
            self.step, self.loss = self.step + 1, loss.item()
        return self.loss

    def update(self):
        self.optimizer.step()

    def state(self):
        """This rank's part of the weights and of the optimizer's state."""
        weights = list(self.model.parameters())
        kept = [each for p in weights for each in self.optimizer.state.get(p, {}).values()]
        local = [t.to_local() if hasattr(t, "to_local") else t for t in weights + kept]
        return str([tensor.tolist() for tensor in local])


class Ddp(Run):
    def spread(self, model, **options):
        return DistributedDataParallel(model, bucket_cap_mb=1e-4, **options)


class DdpScheduled(Ddp):
    def __init__(self):
        super().__init__()
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)

    def update(self):
        super().update()
        Faults.routes("schedule")
        self.schedule.step()


class DdpScaled(Ddp):
    """With a gradient scaler, which waits for the GPU itself, before the optimizer does."""

    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler(DEVICE.type)

    def backward(self, inputs, targets):
        loss = nn.functional.mse_loss(self.model(inputs), targets)
        Faults.routes("loss")
        self.scaler.scale(loss).backward()
        return loss.detach()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class DdpScaledAndFused(DdpScaled):
    """Here the scaler does not wait, but hands its scale to the optimizer."""

    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05, fused=True)


class DdpSkipping(DdpScaled):
    """Two steps of three overflow."""

    def backward(self, inputs, targets):
        return super().backward(inputs, targets * (torch.inf if self.step % 3 else 1))

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update(2.0)


class DdpTwoOptimizers(Ddp):
    def __init__(self):
        super().__init__()
        first, second = self.model.module
        self.optimizer = torch.optim.SGD(first.parameters(), lr=0.05, momentum=0.9)
        self.other = torch.optim.Adam(second.parameters())

    def update(self):
        for optimizer in (self.optimizer, self.other):
            optimizer.step()
        self.other.zero_grad()


class DdpCompiledStep(Ddp):
    def __init__(self):
        super().__init__()
        self.update = torch.compile(self.optimizer.step, backend="aot_eager")


class DdpFindUnused(Ddp):
    def spread(self, model):
        model[0][2].unused = nn.Linear(1, 1, device=DEVICE)
        return super().spread(model, find_unused_parameters=True, gradient_as_bucket_view=True)


class DdpStaticGraph(Ddp):
    def spread(self, model):
        return super().spread(model, static_graph=True)


class DdpCommHook(Ddp):
    """The hook doubles the gradients, so that losing it shows."""

    def spread(self, model):
        def hook(group, bucket):
            bucket.buffer().mul_(2)
            return default_hooks.allreduce_hook(group, bucket)

        group = hook_group()
        model = super().spread(model, process_group=group)
        model.register_comm_hook(group, hook)
        return model


class DdpNoSync(Ddp):
    def spread(self, model):
        return super().spread(model.append(nn.BatchNorm1d(WIDTH, device=DEVICE)))

    def backward(self, inputs, targets):
        with self.model.no_sync():
            super().backward(inputs[:4], targets[:4])
        return super().backward(inputs[4:], targets[4:])


class DdpCompiled(Ddp):
    def spread(self, model):
        return torch.compile(DistributedDataParallel(model), backend="aot_eager")


class Fsdp(Run):
    shape, names = (4,), ("shard",)

    def spread(self, model):
        self.mesh = init_device_mesh(DEVICE.type, self.shape, mesh_dim_names=self.names)
        return self.shard(model, self.mesh)

    def shard(self, model, mesh):
        for layer in (*(each for part in model for each in (part[0], part[3])), model):
            fully_shard(layer, mesh=mesh)
        return model


class FsdpAccumulating(Fsdp):
    def shard(self, model, mesh):
        for layer in (*model, model):
            fully_shard(layer, mesh=mesh)
        return model

    def backward(self, inputs, targets):
        self.model.set_requires_gradient_sync(False)
        super().backward(inputs[:4], targets[:4])
        self.model.set_requires_gradient_sync(True)
        return super().backward(inputs[4:], targets[4:])


class Hsdp(Fsdp):
    shape, names = (2, 2), ("replicate", "shard")


class TensorParallel(Run):
    def data_rank(self):
        return 0

    def spread(self, model, mesh=None):
        self.mesh = mesh or init_device_mesh(DEVICE.type, (4,))
        for part in model:
            plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
            parallel.parallelize_module(part, self.mesh, plan)
        return model


class FsdpWithTensorParallel(TensorParallel):
    def data_rank(self):
        return dist.get_rank() // 2

    def spread(self, model):
        mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("data", "tensor"))
        for layer in (*super().spread(model, mesh["tensor"]), model):
            fully_shard(layer, mesh=mesh["data"])
        return model


class Pipeline(Run):
    schedule_class, stages_per_rank = pipelining.Schedule1F1B, 1

    def data_rank(self):
        return 0

    def spread(self, _):
        parts = nn.ModuleList(block() for _ in range(self.stages_per_rank))
        stages = [
            pipelining.PipelineStage(part, 4 * at + dist.get_rank(), 4 * len(parts), DEVICE)
            for at, part in enumerate(parts)
        ]
        stages = stages if len(stages) > 1 else stages[0]
        self.schedule = self.schedule_class(stages, 4, loss_fn=nn.functional.mse_loss)
        return parts

    def backward(self, inputs, targets):
        losses, rank = [], dist.get_rank()
        target = {"target": targets, "losses": losses} if rank == 3 else {}
        self.schedule.step(*[inputs] * (rank == 0), **target)
        Faults.routes("loss")
        return sum(losses, torch.zeros((), device=DEVICE)).detach()


class InterleavedPipeline(Pipeline):
    schedule_class, stages_per_rank = pipelining.ScheduleInterleaved1F1B, 2


def resources():
    """Threads, file descriptors and resident bytes."""
    with open("/proc/self/statm") as statm:
        memory = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    # A simulated stream gets a thread at its first use, as groups take turns at torch's pool.
    threads = sum(name != "simgpu-stream" for name in thread_names())
    return threads, len(os.listdir("/proc/self/fd")), memory


def thread_names():
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as name:
            yield name.read().strip()
