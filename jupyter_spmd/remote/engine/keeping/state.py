"""The kept variables of a rank: measuring them, and copying them to a snapshot and back."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch

from ....output.wording import size
from ....protocol.errors import SpmdError
from ....protocol.snapshots import DropState, LoadSnapshot, MeasureState, StateSize
from ...common import node_memory
from ...messages.snapshots import Grant
from ...snapshots import random_state
from ...snapshots.capture import Capture, parameters_of
from ...snapshots.in_memory import MemorySource, Slot, place
from ...snapshots.items import OURS, RANDOM, Source, is_dtensor, local_part
from ...snapshots.restore import Restore
from ..distributed import torch_releases
from ..recovery.interface import NoRecovery
from . import old_models


class RankState:
    """Owns the mappings of the rank's slots. The main thread calls it, but for `unmap`."""

    def __init__(self, rank: int, recovery: Callable[[], NoRecovery]) -> None:
        self._rank, self._recovery = rank, recovery
        self.unmap()

    def unmap(self) -> None:
        self._slots: dict[int, Slot] = defaultdict(Slot)

    def measure(self, call: MeasureState) -> StateSize:
        capture = _capture(call.names)
        self._check_finite(capture)
        values = sum(len(getattr(item, "pickled", b"")) for item in capture.items().values())
        placed = place(capture.tensors)[0]
        tensors = list({placed[key]: each for key, each in capture.tensors.items()}.values())
        tensors += (each for made in capture.stateful.values() for each in _state_to_come(made))
        on_disk = sum(local_part(each).nbytes / _copies(each, call.keepers) for each in tensors)
        in_memory = sum(local_part(each).nbytes for each in tensors)
        return StateSize(values + in_memory, round(values / call.keepers + on_disk))

    def write(self, grant: Grant) -> int:
        capture = _capture(grant.names)
        self._check_finite(capture)
        capture.add_own(RANDOM, random_state.get())  # last, as a `state_dict` may draw a number
        slot = self._slots[grant.slot]
        return slot.write(grant.path, capture.items(), capture.tensors, _check_room)

    def _check_finite(self, capture: Capture) -> None:
        """Only what is trained, since a mask or a best loss may well be infinite."""
        modules = (each for each in capture.stateful.values() if isinstance(each, torch.nn.Module))
        weights = [each for module in modules for each in module.parameters()]
        weights += (each for made in self._recovery().optimizers for each in parameters_of(made))
        weights += capture.tensors.values()
        trained = {local_part(each).data_ptr() for each in weights if each.requires_grad}
        for key, tensor in capture.tensors.items():
            part = local_part(tensor).detach()
            is_weight = part.data_ptr() in trained and part.element_size() > 1
            # A sum is quick and needs no memory, but it may overflow by itself.
            if is_weight and not (part.sum().isfinite() or part.isfinite().all()):
                raise SpmdError(f"`{key}` is not finite")

    def drop(self, call: DropState) -> tuple[tuple[str, ...], bool]:
        self._recovery().drop_groups(even_if_whole=call.has_new_ranks)
        torch_releases.forget_compiled()
        return old_models.drop(_namespace(), call.names, call.inputs)

    def load(self, call: LoadSnapshot, in_memory: str) -> tuple[tuple[str, ...], list[Any]]:
        """Returns the variables that differed between ranks, and the optimizers that it loaded."""
        differing: set[str] = set()
        try:
            if call.path:
                from ...snapshots.on_disk import DiskSource  # its imports take a second

                source: Source = (disk := DiskSource(call.path, self._rank % call.world_size))
                differing = disk.differing
            else:
                source = MemorySource(in_memory)
            restore = Restore(source)
            values = restore.into(_variables(restore.names, skips_missing=True))
            for name, value in values.items():
                _assign(name, value)
            # A further rank keeps its own numbers, or it would draw the same as an earlier one.
            if self._rank < call.world_size or RANDOM not in differing:
                random_state.put(source.values([RANDOM])[RANDOM])
        except (OSError, AttributeError, ImportError) as error:  # as for a class that has gone
            raise SpmdError(repr(error)) from error
        per_rank = (restore.variable_of(key) for key in differing if not key.startswith(OURS))
        reached = {id(each) for each in old_models.parts_of(values.values())}
        optimizers = [each for each in self._recovery().optimizers if id(each) in reached]
        return tuple(sorted(set(filter(None, per_rank)))), optimizers


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _variables(names: Iterable[str], skips_missing: bool = False) -> dict[str, Any]:
    found = {}
    for name in names:
        first, *attributes = name.split(".")
        with contextlib.suppress(KeyError, AttributeError):
            found[name] = functools.reduce(getattr, attributes, _namespace()[first])
        if name not in found and not skips_missing:
            raise SpmdError(f"`{name}` is not defined")
    return found


def _capture(names: Iterable[str]) -> Capture:
    return Capture(_variables(names))


def _assign(name: str, value: Any) -> None:
    """A list or a dictionary is filled, since other objects may hold it too."""
    live = _variables([name], skips_missing=True).get(name)
    holder, _, attribute = name.rpartition(".")
    if live is value and value is not None:
        return
    if type(live) is type(value) is list:
        live[:] = value
    elif type(live) is type(value) is dict:
        live.clear()
        live.update(value)
    elif holder:
        setattr(_variables([holder])[holder], attribute, value)
    else:
        _namespace()[name] = value


def _state_to_come(optimizer: Any) -> list[Any]:
    """Tensors as large as those that an optimizer will make at its first step."""
    if not isinstance(optimizer, torch.optim.Optimizer) or optimizer.state:
        return []
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    return [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"] * (bool(group["momentum"]) if is_sgd else 2)
        if parameter.requires_grad
    ]


def _copies(tensor: Any, keepers: int) -> int:
    """How many ranks hold this same part of it, if a plain tensor is the same on all."""
    if not is_dtensor(tensor):
        return keepers
    dimensions = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return torch.Size([n for placement, n in dimensions if placement.is_replicate()]).numel()


def _check_room(growth: int) -> None:
    """Running out of memory would kill ranks. The node's others are growing at the same time."""
    if (needed := growth * int(os.environ["LOCAL_WORLD_SIZE"])) <= node_memory.ALWAYS_FITS:
        return
    _, agent, *_ = psutil.Process().parents()
    if needed > (room := node_memory.room(agent)):
        raise SpmdError(
            f"it needs {size(needed)} more of the node's memory, and {size(room)} is free"
        )
