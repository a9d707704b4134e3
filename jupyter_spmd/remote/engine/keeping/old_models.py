"""Getting the models of an earlier set-up out of the way, before it is run again."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ...snapshots.items import local_part
from ..runtime import heap

_PARTS = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)


def parts_of(values: Iterable[Any]) -> list[Any]:
    """The modules, optimizers and tensors that these lead to."""
    return [
        x for reached in heap.reached_from(values) for x in reached if issubclass(type(x), _PARTS)
    ]


def drop(
    namespace: dict[str, Any], names: Iterable[str], inputs: Iterable[str]
) -> tuple[tuple[str, ...], bool]:
    """Returns the variables that still hold an old model, and whether that was moved to the CPU."""
    needed = set(map(id, parts_of(namespace.get(name) for name in inputs)))
    old, storages = _models_in([namespace.pop(name, None) for name in names], needed)
    if not old:
        return (), False
    # A loss leads to all of the weights, through its graph.
    namespace |= {
        name: value.detach()
        for name, value in namespace.items()
        if issubclass(type(value), torch.Tensor) and value.grad_fn
    }
    gc.collect()
    if not (left := {id(each) for reference in old if (each := reference()) is not None}):
        return (), False
    variables = {name: value for name, value in namespace.items() if not name.startswith("_")}
    reached = zip(variables, heap.reached_from(variables.values()), strict=True)
    holders = tuple(name for name, objects in reached if not left.isdisjoint(map(id, objects)))
    return holders, bool(storages) and _move_to_cpu(storages)


def _models_in(values: list[Any], needed: set[int]) -> tuple[list[weakref.ref[Any]], set[int]]:
    """Their modules, optimizers and weights, and the addresses of all their memory on the GPU."""
    old: list[Any] = []
    for part in parts_of(values):
        if isinstance(part, torch.nn.Module):
            old += [part, *part._parameters.values(), *part._buffers.values()]
        elif isinstance(part, torch.optim.Optimizer):
            old += [part, *parts_of([list(part.state.values())])]
    old = [each for each in old if each is not None and id(each) not in needed]
    tensors = [each for each in old if isinstance(each, torch.Tensor) and each.is_cuda]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return list(map(weakref.ref, old)), set(map(_address, tensors)) - {0}


def _address(tensor: Any) -> int:
    part = local_part(tensor)
    return part.untyped_storage().data_ptr() if part.layout is torch.strided else 0


def _move_to_cpu(storages: set[int]) -> bool:
    """Each view by itself, since freeing memory under a tensor would poison the GPU."""
    plain = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    held = [each for each in plain if each.is_cuda and _address(each) in storages]
    for tensor in held:
        if tensor.is_leaf:
            tensor.grad = None
        tensor.data = tensor.data.cpu()
    return bool(held)
