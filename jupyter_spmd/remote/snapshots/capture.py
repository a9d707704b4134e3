"""Taking variables apart into tensors and other values, with no copy and no change to them.

Keys are those that torch's `get_state_dict` would give. That is not called, since it steps an
optimizer which has no state yet.
"""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...protocol.errors import SpmdError
from ..common.model_names import plain_name
from .items import LAYOUT, OURS, Item, Path, ValueItem, is_dtensor, item_of, key_of

MAX_ITEMS = 200_000
_MOST_OPENED = 1000  # a longer container with no tensors in it is one value
_CONTAINERS = (dict, list, tuple)


class Capture:
    """`tree` has the shape of the variables' state, with a key in place of each item."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.stateful: dict[str, Any] = {}  # the objects, by the key of their state
        self.states: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        self._like: dict[str, str] = {}  # an optimizer's tensor is laid out as its parameter is
        self._parameters: dict[int, tuple[str, str]] = {}  # by id: the plain name, and the key
        self._of_modules: dict[int, Any] = {}  # their states, by id
        self.tree: dict[str, Any] = {}
        for add in (self._note_parameters, self._add_variable):
            for name, value in variables.items():
                try:
                    add((name,), value)
                except RecursionError:
                    raise SpmdError(f"`{name}` contains itself, or is nested too deeply") from None

    def add_own(self, key: str, value: Any) -> None:
        self._paths[key], self.values[key] = (OURS, key.partition(".")[2]), value

    def items(self) -> dict[str, Item]:
        self.add_own(LAYOUT, self._layout())
        paths = self._paths
        found: dict[str, Item] = {key: item_of(paths[key], t) for key, t in self.tensors.items()}
        return found | {k: ValueItem(paths[k], _pickled(k, v)) for k, v in self.values.items()}

    def _layout(self) -> dict[str, Any]:
        sharded = {key: tensor for key, tensor in self.tensors.items() if is_dtensor(tensor)}
        kinds = {key: (t.shape, t.device_mesh, t.placements) for key, t in sharded.items()}
        first = {kind: key for key, kind in reversed(kinds.items())}
        return {
            "tree": self.tree,
            "stateful": list(self.stateful),
            "sharded": list(sharded),
            "on_gpu": [key for key, tensor in self.tensors.items() if tensor.is_cuda],
            "like": {key: first[kind] for key, kind in kinds.items()} | self._like,
        }

    def _note_parameters(self, path: Path, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            # This comes first, as it puts back the shards that FSDP has gathered for an evaluation.
            self._of_modules[id(value)] = self._state_of(path, value)
            for name, parameter in value.named_parameters():
                plain = plain_name(value, name)
                self._parameters.setdefault(id(parameter), (plain, key_of((*path, plain))))
        elif isinstance(value, _CONTAINERS) and len(value) <= _MOST_OPENED:
            for part, child in children(value):
                self._note_parameters((*path, part), child)

    def _add_variable(self, path: Path, value: Any) -> None:
        self.tree[key_of(path)] = self._add(path, value, in_state=False)

    def _add(self, path: Path, value: Any, in_state: bool) -> Any:
        if is_stateful(value):
            key = key_of(path)
            self.stateful[key], self.states[key] = value, self._state_of(path, value)
            return self._add(path, self.states[key], in_state=True)
        if isinstance(value, _CONTAINERS) and (_holds_state(value) or (in_state and _nests(value))):
            added = (self._add((*path, name), each, in_state) for name, each in children(value))
            return rebuilt(value, list(added))
        while (key := key_of(path)) in self._paths:  # as with the keys 1 and "1"
            path = (*path[:-1], f"{path[-1]}'")
        if len(self._paths) == MAX_ITEMS:
            raise SpmdError(
                f"with `{path[0]}`, there are over {MAX_ITEMS:,} tensors and values. Stack its "
                "tensors, or keep numbers in their place"
            )
        if is_dtensor(value) and any(each.is_partial() for each in value.placements):
            raise SpmdError(f"`{key}` is a DTensor with a pending sum. Redistribute it first")
        self._paths[key] = path
        (self.tensors if _is_dense(value) else self.values)[key] = value
        return key

    def _state_of(self, path: Path, value: Any) -> Any:
        if id(value) in self._of_modules:
            return self._of_modules[id(value)]
        if isinstance(value, torch.Generator):
            return value.get_state()
        if isinstance(value, torch.nn.Module):
            if any(type(each).__name__ == "FullyShardedDataParallel" for each in value.modules()):
                raise SpmdError(f"`{key_of(path)}` uses FSDP1, which gathers. Use fully_shard")
            return {plain_name(value, name): each for name, each in value.state_dict().items()}
        state = value.state_dict()
        if isinstance(value, torch.optim.Optimizer) and state.keys() >= {"state", "param_groups"}:
            return self._with_names(path, value, state)
        return state

    def _with_names(self, path: Path, optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        """In place of the parameters' numbers, if the kept modules give each a name of its own."""
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        parameters = dict(zip(numbers, parameters_of(optimizer), strict=False))
        known = {
            n: self._parameters[id(p)] for n, p in parameters.items() if id(p) in self._parameters
        }
        are_unique = len({name for name, _ in known.values()}) == len(numbers)
        names = {number: known[number][0] if are_unique else number for number in numbers}
        for number in known.keys() & state["state"].keys():
            for name, value in children(state["state"][number]):
                if is_dtensor(value) or (_is_dense(value) and value.ndim):
                    self._like[key_of((*path, "state", str(names[number]), name))] = known[number][
                        1
                    ]
        groups = [g | {"params": [names[n] for n in g["params"]]} for g in state["param_groups"]]
        by_name = {names.get(number, number): each for number, each in state["state"].items()}
        return state | {"state": by_name, "param_groups": groups}


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") or isinstance(value, torch.Generator)


def children(container: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(container, dict):
        return ((str(name), each) for name, each in container.items())
    return enumerate(container)


def rebuilt(container: Any, values: list[Any]) -> Any:
    """One of the same type, and with the same keys."""
    if isinstance(container, dict):
        made = copy.copy(container)
        for name, value in zip(container, values, strict=True):
            made[name] = value
        return made
    return getattr(container, "_make", type(container))(values)


def _is_dense(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value.layout is torch.strided and not (value.is_meta or value.is_quantized)
    return is_dtensor(value)


def _holds_state(value: Any) -> bool:
    if not isinstance(value, _CONTAINERS):
        return is_stateful(value) or _is_dense(value)
    inner = value.values() if isinstance(value, dict) else value
    return not set(map(type, inner)) <= {int, float, str} and any(map(_holds_state, inner))


def _nests(value: Any) -> bool:
    """Whether torch.distributed.checkpoint would give its parts keys of their own."""
    if not isinstance(value, dict | list) or len(value) > _MOST_OPENED:
        return False
    return isinstance(value, dict) or any(map(_nests, value))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer) or is_dtensor(value):
            raise pickle.PicklingError(
                f"it holds a {type(value).__name__}, but has no state_dict()"
            )
        return NotImplemented


def _pickled(key: str, value: Any) -> bytes:
    """Classes go by name, so that a value comes back with the class that the set-up defines."""
    try:
        _Pickler(buffer := io.BytesIO(), protocol=5).dump(value)
    except Exception as error:
        raise SpmdError(
            f"`{key}` cannot be kept: {error}. Name the parts that matter, as in `{key}.model`, "
            "or give it state_dict() and load_state_dict()"
        ) from error
    return buffer.getvalue()
