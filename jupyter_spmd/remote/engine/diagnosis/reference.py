"""Comparing a rank's parts of a model with a whole one that it also holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ....output.findings import in_order, unlike_reference
from ....protocol.diffs import MAX_FINDINGS, Compared, CompareToReference
from ....protocol.errors import SpmdError
from ....protocol.findings import Finding
from ...snapshots.broadcast import device_for
from ...snapshots.items import is_dtensor
from . import tensors
from .entries import Entries, Entry, Role, look_up
from .notes import Notes


def compare(rank: int, call: CompareToReference, computed_in: torch.dtype | None) -> Compared:
    """`computed_in` is the coarsest type that a watched cell has seen."""
    ours, theirs, notes = Entries([call.name]), Entries([call.reference]), Notes()
    if any(is_dtensor(each.value) for each in theirs.by_name.values()):
        raise SpmdError(f"`{call.reference}` is sharded. Give a whole, plain model as ref=")
    computed_in = tensors.coarsest(computed_in or torch.float64, *_fsdp_types(look_up(call.name)))
    left, found, compared = dict(ours.by_name), list[Finding](), 0
    is_module = isinstance(look_up(call.reference), torch.nn.Module)
    for their in theirs.by_name.values():
        name = their.name if is_module else call.name + their.name.removeprefix(call.reference)
        our = left.pop(name, None)
        try:
            expected = _expected(their, call)  # on every rank, since it may communicate
            if not our:
                raise tensors.NotComparable("only the reference has them")
            finding = _compare(rank, our, expected, call, computed_in)
        except tensors.NotComparable as why:
            notes.skip(name, str(why))
            continue
        compared += 1
        if finding and our.allowed and not call.strict:
            notes.allow(name, our.allowed)
        elif finding:
            found.append(finding)
    for name in left:
        notes.skip(name, "the reference has nothing of that name")
    first = in_order(found)[:MAX_FINDINGS]
    return Compared(first, len(found), compared, notes.sentences(), ours.peers.mesh)


def _expected(their: Entry, call: CompareToReference) -> Any:
    """Data parallelism takes the mean of the gradients that the ranks have from their batches."""
    if their.role is not Role.GRADIENT or not call.has_own_batches or isinstance(their.value, str):
        return their.value
    if not (call.has_all_ranks and dist.is_initialized()):
        raise tensors.NotComparable("the mean of the reference's gradients needs all ranks")
    device = device_for(their.value)
    total = their.value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total.div_(dist.get_world_size())


def _compare(
    rank: int, our: Entry, expected: Any, call: CompareToReference, computed_in: torch.dtype
) -> Finding | None:
    texts = [each for each in (our.value, expected) if isinstance(each, str)]
    if our.skipped or (our.role is Role.GRADIENT and texts):
        raise tensors.NotComparable(our.skipped or "one model or both have no gradient")
    if texts:
        is_same = len(texts) == 2 and our.value == expected
        return None if is_same else unlike_reference(our.name, our.name, frozenset({rank}))
    values, whole = tensors.local_values(our.value), tensors.local_values(expected)
    place, precision = (
        tensors.place_of(our.value),
        computed_in if our.role is Role.GRADIENT else None,
    )
    with tensors.unnoticed():
        try:
            parts = list(tensors.parts_like(whole, values.shape, place))
        except tensors.NotComparable:
            parts = []
        if not parts or (place and len(parts) > 1):
            what = f"The shape of {our.name}, {list(our.value.shape)},"
            return unlike_reference(our.name, what, frozenset({rank}))
        limits = call.tolerance, precision, tensors.largest_in(whole) if precision else 0
        amount = min(tensors.excess(values, part, *limits) for part in parts)
    return unlike_reference(our.name, our.name, frozenset({rank}), amount) if amount else None


def _fsdp_types(model: Any) -> Iterator[torch.dtype]:
    """With mixed precision, its gradients are coarser than their type."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        with contextlib.suppress(AttributeError):
            yield module._get_fsdp_state()._mp_policy.param_dtype or torch.float64  # type: ignore[operator]
