"""Copying one rank's state into the same objects on the others, a tensor at a time."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...protocol.errors import SpmdError
from .capture import Capture, is_stateful
from .items import TensorItem, is_dtensor
from .restore import Restore


def broadcast(objects: Sequence[Any], src: int, group: Any) -> None:
    if not all(is_stateful(each) or isinstance(each, torch.Tensor) for each in objects):
        raise SpmdError("spmd_broadcast takes tensors, and objects that have a state_dict().")
    groups = (each.process_group for each in objects if hasattr(each, "process_group"))
    variables = {f"argument {at}": each for at, each in enumerate(objects, 1)}
    capture = Capture(variables)
    if any(map(is_dtensor, capture.tensors.values())):
        raise SpmdError("spmd_broadcast is for replicas, and this state is sharded.")
    source = _Broadcast(capture, src, group or next(groups, None))
    if dist.get_rank() == src:
        source.fill(capture.tensors)
    else:
        Restore(source).into(variables)


def device_for(tensor: torch.Tensor, group: Any = None) -> torch.device:
    """Its own, unless the group has no backend for that, as NCCL has none for the CPU."""
    served = (group or dist.group.WORLD)._device_types  # type: ignore[union-attr]
    return tensor.device if tensor.device.type in (each.type for each in served) else served[0]


class _Broadcast:
    """A source of items, in whose `fill` the sender takes part too."""

    def __init__(self, capture: Capture, src: int, group: Any) -> None:
        self._src, self._group = src, group
        listing: list[Any] = [capture.items() if dist.get_rank() == src else None]
        dist.broadcast_object_list(listing, src, group)
        (self._items,) = listing

    def values(self, keys: list[str]) -> dict[str, Any]:
        return {key: pickle.loads(self._items[key].pickled) for key in keys}

    def describe(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        return (
            (item.shape, item.dtype) if isinstance(item := self._items[key], TensorItem) else None
        )

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        for _, target in sorted(targets.items()):
            travelling = target.detach().to(device_for(target, self._group)).contiguous()
            dist.broadcast(travelling, self._src, self._group)
            target.detach().copy_(travelling)
