"""Reading tensors in chunks, so that a look at them needs little memory of its own."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ....protocol.diffs import Tolerance
from ...snapshots.items import is_dtensor, item_of, local_part

CHUNK = 2**18  # elements
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# rtol and atol, as in torch.testing. Other types have to be equal.
_TOLERANCES = {
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float16: (1e-3, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_ROUNDINGS = 4  # that an output or a gradient is allowed, as it has come through many layers
_MOST_PARTS_TRIED = 1024


class NotComparable(Exception):
    """Its text says why, of any number of tensors."""


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """By autograd, and by modes that count or record operations, as checkpointing's does."""
    with torch.no_grad(), vars(torch._C)["_DisableTorchDispatch"]():
        yield


def local_values(tensor: Any) -> torch.Tensor:
    """This rank's part, as a plain tensor of real numbers."""
    if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
        raise NotComparable("a sum over ranks is pending")
    local: Any = local_part(tensor)
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.trigger_wait()
    is_dense = local.layout is torch.strided and not (local.is_quantized or local.is_nested)
    if local.is_meta or not is_dense or hasattr(local, "__tensor_flatten__"):
        raise NotComparable("only plain, dense tensors and DTensors of them can be read")
    if torch.nn.parameter.is_lazy(local) or local.numel() > 0 == local.untyped_storage().size():
        raise NotComparable("no values are there at present")
    with unnoticed():
        values: torch.Tensor = local.detach()
        return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Flat ones, which follow from the shape alone."""
    if tensor.numel() <= CHUNK:
        yield from [tensor.reshape(-1)] * bool(tensor.numel())
    elif len(tensor) == 1:
        yield from chunks(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK * len(tensor) // tensor.numel())):
            yield from chunks(part)


class Digests:
    """Sums of a tensor's bits with random weights, taken on its own device."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        odd = torch.randint(2**62, (CHUNK,), generator=generator, device="cpu") * 2 + 1
        self._weights = {odd.device: odd}

    def of(self, tensor: torch.Tensor) -> int:
        if tensor.device not in self._weights:
            self._weights[tensor.device] = self._weights[torch.device("cpu")].to(tensor.device)
        weights, total = self._weights[tensor.device], tensor.new_zeros((), dtype=torch.int64)
        for chunk in chunks(tensor):
            bits = chunk.view(_INTEGERS[chunk.element_size()])
            total = total * 31 + (weights[: len(bits)] * bits).sum()
        return int(total)


def not_finite(tensor: torch.Tensor) -> str:
    """Which such values it has."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return ""
    if math.isfinite(tensor.sum()):  # the usual case, in one pass
        return ""
    for word, test in (("NaN", torch.isnan), ("inf", torch.isposinf), ("-inf", torch.isneginf)):
        if any(test(chunk).any() for chunk in chunks(tensor)):
            return word
    return ""


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Equal infinities and two NaNs do not differ, and one NaN differs without bound."""
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return (ours - theirs).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(is_same, 0)


def largest_in(tensor: torch.Tensor) -> float:
    return max((float(c.float().abs().nan_to_num_(0, 0).max()) for c in chunks(tensor)), default=0)


def coarsest(*types: torch.dtype) -> torch.dtype:
    return max(types, key=lambda each: _TOLERANCES.get(each, (0, 0)))


def place_of(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """A DTensor's whole shape, and where this rank's part begins."""
    return (tuple(tensor.shape), item_of((), tensor).offsets) if is_dtensor(tensor) else None


def parts_like(
    whole: torch.Tensor, shape: torch.Size, place: tuple[tuple[int, ...], tuple[int, ...]] | None
) -> Iterator[torch.Tensor]:
    """The parts of `whole` that a rank's tensor may stand for. A plain one does not say which."""
    block, offsets = place or (shape, (0,) * len(shape))
    sizes = list(zip(whole.shape, block, strict=False))
    fits = len(block) == whole.ndim and all(a == b or (b and a % b == 0) for a, b in sizes)
    if not fits or whole.numel() > _MOST_PARTS_TRIED * math.prod(block):
        raise NotComparable("the reference has another shape")
    for corner in itertools.product(*(range(0, a or 1, b or 1) for a, b in sizes)):
        starts = map(sum, zip(corner, offsets, strict=True))
        yield whole[tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=False))]


def excess(
    ours: torch.Tensor,
    theirs: torch.Tensor,
    tolerance: Tolerance,
    computed_in: torch.dtype | None = None,
    largest: float = 0,
    scale: float = 1,
    outliers: float = 0,
) -> float:
    """The largest difference, or 0 if all are within the tolerance.

    Rounding errors of a sum follow its terms and not its result. So for what was computed, `rtol`
    goes by the whole tensor's `largest` value.
    `outliers` is the share of values that may lie beyond.
    """
    types = (ours.dtype, theirs.dtype, computed_in or ours.dtype)
    rtol, atol = _TOLERANCES.get(coarsest(*types), (0, 0))
    rtol = rtol * (_ROUNDINGS if computed_in else 1) if tolerance.rtol is None else tolerance.rtol
    atol = atol if tolerance.atol is None else tolerance.atol
    wide = torch.float32 if ours.is_floating_point() and ours.itemsize < 8 else torch.float64
    worst, beyond = 0.0, 0
    for our, their in zip(chunks(ours), chunks(theirs), strict=True):
        found = differences(our.to(wide), expected := their.to(our.device, wide) * scale)
        size = largest * scale if computed_in else expected.abs_().nan_to_num_(0, 0)
        beyond += int((found > atol + rtol * size).sum())
        worst = max(worst, float(found.max()))
    return worst if beyond > outliers * ours.numel() else 0
