"""The items that a snapshot consists of. Their keys and the layout are a stored format."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Path = tuple[str | int, ...]

OURS = "_spmd"  # begins the keys that are not the user's
LAYOUT = f"{OURS}.layout"  # how the items make up the variables
RANDOM = f"{OURS}.random"
ALIASES = f"{OURS}.aliases"  # on the disk: by rank, where its items are that differ from others'


@dataclass(frozen=True)
class TensorItem:
    """A rank's part of a tensor."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    local_shape: tuple[int, ...]
    mesh: tuple[int, ...] = ()  # the ranks that a DTensor is spread over

    @property
    def nbytes(self) -> int:
        return torch.Size(self.local_shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class ValueItem:
    path: Path
    pickled: bytes


Item = TensorItem | ValueItem


class Source(Protocol):
    """Where a rank's items are read from."""

    def values(self, keys: list[str]) -> dict[str, Any]: ...

    def describe(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        """The whole shape and the type, if that is a tensor."""

    def fill(self, targets: dict[str, torch.Tensor]) -> None: ...


def key_of(path: Path) -> str:
    """As torch.distributed.checkpoint flattens a state dict."""
    return ".".join(map(str, path))


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return bool(module and isinstance(value, module.DTensor))


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def item_of(path: Path, tensor: Any) -> TensorItem:
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        return TensorItem(path, tensor.dtype, shape, (0,) * len(shape), shape)
    offsets, mesh = _place_of(tensor.shape, tensor.device_mesh, tensor.placements)
    return TensorItem(path, tensor.dtype, shape, offsets, tuple(local_part(tensor).shape), mesh)


@functools.lru_cache(1024)
def _place_of(shape: Any, mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(offsets), tuple(mesh.mesh.flatten().tolist())
