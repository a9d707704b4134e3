"""What a rank finds in its models, optimizers and schedulers after a failure."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...messages.recovery import Inspection, Replica
from ..patches import Torch
from .instances import made_by
from .optimizer_steps import Steps
from .reset_models import Ddp, Model

_CHUNK_ELEMENTS = 2**22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NAME_DEPTH = 3  # as in `trainer.strategy.model`

Names = dict[int, str]  # by id


def inspect_models(
    rank: int, models: list[Model], namespace: Mapping[str, Any], steps: Steps, mid_step: bool
) -> Inspection:
    optimizers, schedulers = made_by(Torch.NEW_OPTIMIZER), made_by(Torch.NEW_SCHEDULER)
    chained = {id(inner) for each in schedulers for inner in getattr(each, "_schedulers", ())}
    schedulers = [each for each in schedulers if id(each) not in chained]
    wrapped = [m for m in models if isinstance(m, Ddp) and m.is_in_use]
    names = _find_names([*optimizers, *schedulers, *(m.found for m in wrapped)], namespace)
    parameters = [parameter for each in optimizers for parameter in _parameters(each)]
    return Inspection(
        rank,
        tuple(_replica(model, optimizers, schedulers, names) for model in wrapped),
        sharded=any(model.sharded for model in models)
        or any(hasattr(each, "consolidate_state_dict") for each in optimizers)  # ZeRO
        or not all(map(_is_plain, parameters)),
        has_gradients=(mid_step and (bool(wrapped) or any(p.grad is not None for p in parameters)))
        or (steps.has_run_forward and any(map(steps.has_new_gradients, optimizers))),
        epochs=tuple(int(getattr(each, "last_epoch", 0)) for each in schedulers),
        optimizer=_only_name(optimizers, names),
        scheduler=_only_name(schedulers, names),
    )


def _parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def _is_plain(parameter: torch.Tensor) -> bool:
    return type(parameter) in (torch.Tensor, torch.nn.Parameter)


def _replica(model: Ddp, optimizers: list[Any], schedulers: list[Any], names: Names) -> Replica:
    ddp, shared = model.found, list(filter(_is_plain, model.synchronised()))
    ids = set(map(id, shared))
    helpers = [each for each in optimizers if not ids.isdisjoint(map(id, _parameters(each)))]
    helpers += [each for each in schedulers if getattr(each, "optimizer", None) in helpers]
    found = [names.get(id(ddp), ""), *sorted(names.get(id(each), "") for each in helpers)]
    return Replica(
        model.identity,
        sum(map(_checksum, shared)),
        tuple(found) if all(found) else (),
        all(bool(chunk.isfinite().all()) for each in shared for chunk in _chunks(each)),
        ddp.process_group.size() if ddp.will_sync_module_buffers() else 0,
    )


def _chunks(parameter: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """So that a check needs little memory of its own."""
    return tuple(parameter.detach().reshape(-1).split(_CHUNK_ELEMENTS))


def _checksum(parameter: torch.Tensor) -> int:
    """Of its bits, since a sum of floats depends on the order of adding."""
    integer = _INTEGERS.get(parameter.element_size(), torch.int32)
    return sum(int(chunk.view(integer).sum()) for chunk in _chunks(parameter))


def _only_name(candidates: list[Any], names: Names) -> str:
    found = [names[id(each)] for each in candidates if id(each) in names]
    return found[0] if len(found) == 1 else ""


def _find_names(wanted: list[Any], namespace: Mapping[str, Any]) -> Names:
    """How a cell would write each: as a variable, or else as an attribute of one."""
    missing, names, seen = set(map(id, wanted)), Names(), set[int]()
    level = [(name, value) for name, value in namespace.items() if not name.startswith("_")]
    for _ in range(_NAME_DEPTH):
        names |= {id(value): name for name, value in reversed(level) if id(value) in missing}
        if not (missing := missing - names.keys()):
            break
        holders = {id(value): (name, value) for name, value in level if id(value) not in seen}
        seen |= holders.keys()
        level = [
            (f"{path}.{name}", value)
            for path, holder in holders.values()
            for name, value in _attributes(holder).items()
            if isinstance(name, str) and name.isidentifier() and not name.startswith("__")
        ]
    return names


def _attributes(holder: Any) -> dict[Any, Any]:
    """Read so that none of the user's code runs."""
    if issubclass(type(holder), type | types.ModuleType):
        return {}
    try:
        found = dict(object.__getattribute__(holder, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    return found | found.get("_modules", {}) if issubclass(type(holder), torch.nn.Module) else found
