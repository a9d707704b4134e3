"""One rank's snapshot in a file of its agent's memory: the tensors, and then a list of the items.

Only the code that wrote it reads it, so it has no version.
"""

from __future__ import annotations

import mmap
import os
import pickle
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...protocol.errors import Code, SpmdError
from .items import Item, TensorItem, ValueItem, item_of, local_part

_LIST_AT = struct.Struct("!Q")  # at the file's start
_ALIGNMENT = 64
_SPARE_BYTES = 2**20  # so that a state that grows a little is not mapped anew each time
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class Slot:
    """Keeps a file mapped, as the faults of a new mapping take longer than the copy."""

    def __init__(self) -> None:
        self._inode, self._memory = 0, memoryview(b"")

    def write(
        self,
        path: str,
        items: Mapping[str, Item],
        tensors: Mapping[str, Any],
        check_room: Callable[[int], None],
    ) -> int:
        """Returns the size. `check_room` is told by how much the file is about to grow."""
        starts, parts, end = place(tensors)
        listing = pickle.dumps((items, starts))
        with open(path, "r+b") as file:
            found = os.fstat(file.fileno())
            check_room(end + len(listing) - found.st_size)
            if end > len(self._memory) or found.st_ino != self._inode:
                file.truncate(size := end + _SPARE_BYTES)
                self._memory = memoryview(mmap.mmap(file.fileno(), size, _MAP_FLAGS))
                self._inode = found.st_ino
            for start, part in parts.items():
                _tensor_at(self._memory, start, part.dtype, part.shape).copy_(part.detach())
            _LIST_AT.pack_into(self._memory, 0, file.seek(len(self._memory)))
            file.write(listing)
        return end + len(listing)


def place(tensors: Mapping[str, Any]) -> tuple[dict[str, int], dict[int, torch.Tensor], int]:
    """Where each key's tensor starts, what to copy there, and the end. Tied weights share."""
    starts, parts, known, end = {}, {}, dict[object, int](), _ALIGNMENT
    for key, tensor in tensors.items():
        part = local_part(tensor)
        memory = part.data_ptr() or key, part.dtype, part.shape, part.stride()
        if (start := known.setdefault(memory, end)) == end:
            parts[start] = part
            end += (part.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        starts[key] = start
    return starts, parts, end


def _tensor_at(memory: Any, start: int, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    if not (count := torch.Size(shape).numel()):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape)


class MemorySource:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            file.seek(*_LIST_AT.unpack_from(self._memory))
            listing: tuple[dict[str, Item], dict[str, int]] = pickle.load(file)
        self.items, self._starts = listing

    def tensor(self, key: str) -> torch.Tensor:
        item = self.items[key]
        assert isinstance(item, TensorItem)
        return _tensor_at(self._memory, self._starts[key], item.dtype, item.local_shape)

    def bytes_of(self, key: str) -> bytes | memoryview:
        if isinstance(item := self.items[key], ValueItem):
            return item.pickled
        return memoryview(self._memory)[self._starts[key] :][: item.nbytes]

    def values(self, keys: list[str]) -> dict[str, Any]:
        return {key: pickle.loads(self.bytes_of(key)) for key in keys}

    def describe(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        return (item.shape, item.dtype) if isinstance(item := self.items[key], TensorItem) else None

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        for key, target in targets.items():
            had, has = self.items[key], item_of((), target)
            assert isinstance(had, TensorItem)
            if (had.offsets, had.local_shape) != (has.offsets, has.local_shape):
                raise SpmdError(
                    f"`{key}` is sharded in another way now, which takes a copy on the disk",
                    code=Code.OTHER_SHARDING,
                )
        for key, target in targets.items():
            local_part(target).copy_(self.tensor(key))
