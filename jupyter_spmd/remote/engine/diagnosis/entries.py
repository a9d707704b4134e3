"""Taking variables apart into what a diff compares, with no copy and no change to them."""

from __future__ import annotations

import argparse
import builtins
import dataclasses
import enum
import numbers
import os
import sys
import types
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _NormBase

from ....protocol.errors import SpmdError
from ...common.model_names import plain_name
from ...snapshots.items import is_dtensor
from ..recovery.instances import have_used_no_sync
from .peers import Peers, shard_key

MAX_ENTRIES = 100_000
_PLAIN = (numbers.Number, str, bytes, type(None), range, enum.Enum, os.PathLike, torch.dtype)
_RECORDS = (argparse.Namespace, types.SimpleNamespace)
_WITH_STATE = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_MOST_OPENED = 1000  # a longer list of plain values is one value


class Role(enum.Enum):
    TRAINED = "trained"  # a parameter, or an optimizer's state
    GRADIENT = "gradient"
    OTHER = "other"


class Entry(NamedTuple):
    name: str
    value: Any  # a tensor, or else a text that stands for the value
    peers: str = ""  # equal on the ranks that should hold the same
    role: Role = Role.OTHER
    allowed: str = ""  # why it may differ
    skipped: str = ""  # why it cannot be compared


def look_up(name: str) -> Any:
    """During a loop, its function's own variables count too."""
    variables, loop = vars(sys.modules["__main__"]), vars(builtins).get("loop_frame")
    try:
        return eval(name, variables, ChainMap(variables, loop.f_locals if loop else {}))
    except NameError as error:
        hint = "A variable of the notebook needs %spmd_push first"
        raise SpmdError(f"`{error.name}` is not defined. {hint}") from None
    except Exception as error:  # noqa: BLE001 - the user's own expression
        raise SpmdError(f"`{name}` raised {type(error).__name__}: {error}") from None


class Entries:
    """With one variable, a module's tensors go by their own names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.peers, self.by_name = Peers(), dict[str, Entry]()
        for name in names:
            value = look_up(name)
            is_alone = len(names) == 1 and isinstance(value, torch.nn.Module)
            try:
                for entry in self._of("" if is_alone else name, value):
                    self.by_name.setdefault(entry.name, entry)
                    if len(self.by_name) > MAX_ENTRIES:
                        raise SpmdError(f"`{name}` has over {MAX_ENTRIES:,} parts. Name fewer")
            except RecursionError:
                raise SpmdError(f"`{name}` contains itself, or is nested too deeply") from None

    def _of(self, name: str, value: Any) -> Iterator[Entry]:
        if isinstance(value, torch.nn.Module):
            yield from self._of_module(f"{name}." if name else "", value)
        elif isinstance(value, torch.optim.Optimizer):
            yield from self._of_optimizer(name, value)
        elif isinstance(value, torch.nn.Parameter):
            yield from self._of_parameter(name, value, None)
        elif isinstance(value, torch.Tensor):
            yield Entry(name, value, self.peers.of_value(value) + shard_key(value))
        elif isinstance(value, torch.Generator):
            yield Entry(name, value.get_state())
        elif type(value).__name__ == "ndarray":
            is_numeric = value.dtype.kind in "biufc" and value.dtype.isnative
            yield Entry(name, torch.tensor(value.copy()) if is_numeric else repr(value.tolist()))
        elif isinstance(value, set | frozenset) and all(isinstance(v, _PLAIN) for v in value):
            yield Entry(name, f"{{{', '.join(sorted(map(repr, value)))}}}")
        elif isinstance(value, _PLAIN) or _is_one_value(value):
            yield Entry(name, repr(value))
        elif (parts := _parts_of(name, value)) is not None:
            for part, child in parts:
                yield from self._of(part, child)
        else:
            yield Entry(name, "", skipped=f"a {type(value).__name__} is not data")

    def _of_module(self, prefix: str, model: Any) -> Iterator[Entry]:
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules()):
            yield Entry(prefix[:-1] or "the model", "", skipped="FSDP1 does not name its shards")
            return
        sibling = next(filter(is_dtensor, model.parameters()), None)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            yield from self._of_parameter(prefix + plain_name(model, name), parameter, sibling)
        statistics = {
            id(buffer)
            for module in model.modules()
            if isinstance(module, _NormBase) and not isinstance(module, torch.nn.SyncBatchNorm)
            for buffer in module.buffers()
        }
        for name, buffer in model.named_buffers(remove_duplicate=False):
            ddp, allowed = self.peers.ddp_of.get(id(buffer)), ""
            if id(buffer) in statistics:
                allowed = "BatchNorm keeps statistics of each rank's own batches"
            elif ddp and ddp.broadcast_buffers:
                allowed = "DDP copies buffers from its first rank before a forward pass"
            peers = self.peers.of_model(buffer, sibling) + shard_key(buffer)
            yield Entry(prefix + plain_name(model, name), buffer, peers, allowed=allowed)

    def _of_parameter(self, name: str, parameter: Any, sibling: Any) -> Iterator[Entry]:
        peers, ddp = self.peers.of_model(parameter, sibling), self.peers.ddp_of.get(id(parameter))
        allowed = self._left_out_by_ddp(parameter)
        yield Entry(name, parameter, peers + shard_key(parameter), Role.TRAINED, allowed)
        if not parameter.requires_grad:
            return
        # DDP clears this flag in a forward pass that it does not reduce, an evaluation's too.
        has_skipped = ddp and ddp in have_used_no_sync and not ddp.require_forward_param_sync
        if has_skipped or (ddp and not ddp.require_backward_grad_sync):
            allowed = allowed or "DDP does not sum gradients under no_sync"
        gradient = "None" if parameter.grad is None else parameter.grad
        peers += shard_key(parameter if parameter.grad is None else gradient)
        yield Entry(f"{name}.grad", gradient, peers, Role.GRADIENT, allowed)

    def _left_out_by_ddp(self, parameter: Any) -> str:
        ddp = self.peers.ddp_of.get(id(parameter))
        if ddp and ddp.parameters_to_ignore:
            synchronised = getattr(ddp, "_module_parameters", [parameter])
            if not any(each is parameter for each in synchronised):
                return "DDP was told to ignore them"
        return ""

    def _of_optimizer(self, name: str, optimizer: Any) -> Iterator[Entry]:
        if hasattr(optimizer, "consolidate_state_dict"):
            yield Entry(f"{name}.state", "", skipped="ZeRO gives each rank its own part")
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        sibling, known = next(filter(is_dtensor, parameters), None), _parameter_names()
        for at, parameter in enumerate(parameters):
            peers = self.peers.of_model(parameter, sibling)
            allowed = self._left_out_by_ddp(parameter)
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                path = f"{name}.state[{known.get(id(parameter), at)}].{key}"
                for entry in self._of(path, value):
                    # What an optimizer keeps in plain tensors for a shard is of that shard.
                    is_plain = not is_dtensor(entry.value) and getattr(entry.value, "ndim", 0) > 0
                    shard = shard_key(parameter if is_plain else entry.value)
                    yield entry._replace(peers=peers + shard, role=Role.TRAINED, allowed=allowed)
        for at, group in enumerate(optimizer.param_groups):
            for key in sorted(group.keys() - {"params", "param_names"}):
                yield from self._of(f"{name}.param_groups[{at}][{key!r}]", group[key])


def _parameter_names() -> dict[int, str]:
    """By id, as the largest module among the variables has them."""
    variables = list(vars(sys.modules["__main__"]).values())
    models = [each for each in variables if issubclass(type(each), torch.nn.Module)]
    models.sort(key=lambda model: sum(1 for _ in model.parameters()))
    return {
        id(p): plain_name(model, name) for model in models for name, p in model.named_parameters()
    }


def _is_one_value(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and not 0 < len(value) <= _MOST_OPENED
    return is_list and all(isinstance(each, _PLAIN) for each in value)


def _parts_of(name: str, value: Any) -> Iterator[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return ((f"{name}[{key!r}]", each) for key, each in value.items())
    if isinstance(value, Sequence):
        return ((f"{name}[{at}]", each) for at, each in enumerate(value))
    if isinstance(value, _WITH_STATE):
        fields = value.state_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, _RECORDS):
        fields = vars(value)
    else:
        return None
    return ((f"{name}.{key}", each) for key, each in fields.items())
