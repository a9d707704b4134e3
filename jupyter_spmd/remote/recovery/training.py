"""How far a rank's training has come, so that the hub can tell if the ranks have parted."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .models import Ddp, Model, find_optimizers
from .reports import Inspection

_CHUNK_ELEMENTS = 2**22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class StepCounter:
    def __init__(self) -> None:
        self.begun = self.ended = 0

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    # A compiled step goes uncounted: it would be compiled again for every value of the count.

    def _before(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.begun += 1

    def _after(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.ended += 1


def inspect_models(rank: int, models: list[Model]) -> Inspection:
    optimizers = find_optimizers()
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    parameters = [parameter for group in groups for parameter in group["params"]]
    wrapped = [m.found for m in models if isinstance(m, Ddp) and hasattr(m.found, "_comm_hooks")]
    return Inspection(
        rank,
        tuple(filter(None, map(_replica, wrapped))),
        any(model.sharded for model in models) or not all(map(_is_plain, parameters)),
        any(parameter.grad is not None for parameter in parameters),
    )


def _is_plain(parameter: torch.Tensor) -> bool:
    return type(parameter) in (torch.Tensor, torch.nn.Parameter)


def _replica(ddp: Any) -> tuple[str, int] | None:
    shared = [
        parameter
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and _is_plain(parameter) and name not in ddp.parameters_to_ignore
    ]
    if ddp.process_group not in dist.distributed_c10d._world.pg_map:
        return None
    first = dist.get_process_group_ranks(ddp.process_group)[0]
    identity = f"{ddp.process_group.group_name}/{first}/{sum(p.numel() for p in shared)}"
    return identity, sum(map(_checksum, shared))


def _checksum(parameter: torch.Tensor) -> int:
    """Of its bits, since a sum of floats depends on the order of adding."""
    flat = parameter.detach().reshape(-1)
    bits = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
    return sum(int(chunk.sum()) for chunk in bits.split(_CHUNK_ELEMENTS))
