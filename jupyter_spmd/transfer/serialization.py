"""Variables as one stream of bytes, which refers to their memory rather than copying it.

A line of JSON gives the sizes of the tensors' storages. Then come those, and a pickle for each
variable. The pickles share a memo, so that an optimizer still holds its model's parameters.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import io
import itertools
import json
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..protocol.errors import Code, SpmdError
from ..protocol.transfers import Sharded
from .pickling import Pickler
from .unpickling import Arrival, Unpickler

_PIECE_BYTES = 2**20
_HUGE_PAGE_BYTES = 2**21
_MADV_HUGEPAGE = 14


class NotRebuilt(SpmdError):
    pass


class Payload:
    """Pieces of memory, read as if they lay end to end."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self._pieces = list(pieces)
        self._starts = list(itertools.accumulate(map(len, pieces), initial=0))
        self.size = self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def pieces(self, start: int) -> Iterator[memoryview]:
        while start < self.size:
            index = bisect.bisect_right(self._starts, start) - 1
            yield (piece := self._pieces[index][start - self._starts[index] :][:_PIECE_BYTES])
            start += len(piece)

    def close(self) -> None:
        """While there is a view of it, a bytearray cannot be resized."""
        self._pieces.clear()


class _Collector:
    def __init__(self) -> None:
        self.pieces: list[memoryview] = []

    def write(self, data: Any) -> None:
        self.pieces.append(pickle.PickleBuffer(data).raw())

    def take(self, pickler: Pickler, name: str, value: Any) -> list[memoryview]:
        try:
            pickler.dump(value)
        except (Exception, SystemExit) as error:  # the value's own __reduce__ may raise anything
            self.pieces.clear()
            cause = repr(error) if isinstance(error, SystemExit) else error
            raise SpmdError(f"`{name}` cannot be pickled: {cause}") from error
        pieces, self.pieces = self.pieces, []
        return pieces


class Packing:
    """Variables that have been pickled. No tensor has been copied yet."""

    def __init__(
        self,
        values: Mapping[str, Any],
        same_python: bool,
        wholes: Iterator[Any] | None = None,
        kind: type[Pickler] = Pickler,
    ) -> None:
        collector = _Collector()
        pickler = kind(collector, same_python, wholes)
        self._parts: list[tuple[list[Any], list[memoryview]]] = []
        self.sharded: list[tuple[Sharded, Any]] = []
        for name, value in values.items():
            known = len(pickler.storages)
            pieces = collector.take(pickler, name, value)
            self._parts.append((pickler.storages[known:], pieces))
            self.sharded += [(_describe(name, t), t) for t in pickler.sharded[len(self.sharded) :]]

    @property
    def size(self) -> int:
        return sum(
            sum(storage.nbytes() for storage in storages) + sum(map(len, pieces))
            for storages, pieces in self._parts
        )

    def payload(self) -> Payload:
        sizes = tuple(tuple(s.nbytes() for s in storages) for storages, _ in self._parts)
        bulk = [_memory_of(storage.cpu()) for storages, _ in self._parts for storage in storages]
        pickles = [piece for _, pieces in self._parts for piece in pieces]
        return Payload([memoryview(f"{json.dumps(sizes)}\n".encode()), *bulk, *pickles])


def _describe(name: str, tensor: Any) -> Sharded:
    mesh = frozenset(tensor.device_mesh.mesh.flatten().tolist())
    layout = f"{tuple(tensor.shape)} {tensor.dtype} {tensor.placements}"
    return Sharded(name, mesh, layout, tensor.numel() * tensor.element_size())


def _memory_of(storage: Any) -> memoryview:
    """Not through numpy, after which a storage can never be resized, as FSDP must."""
    array = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    array.storage = storage  # keeps the memory alive
    return memoryview(array).cast("B") if len(array) else memoryview(bytearray())


def unpack(stream: io.BufferedIOBase, names: Sequence[str], arrival: Arrival) -> dict[str, Any]:
    unpickler, values = Unpickler(stream, arrival), {}
    for name, sizes in zip(names, json.loads(stream.readline()), strict=True):
        with _rebuilding(name):
            arrival.storages += [_read_storage(stream, size) for size in sizes]
    for name in names:
        with _rebuilding(name):
            values[name] = unpickler.load()
    return values


@contextlib.contextmanager
def _rebuilding(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # the value's own classes may raise anything
        text = f"`{name}` cannot be rebuilt ({type(error).__name__}: {error})"
        code = Code.NO_MODULE if isinstance(error, ModuleNotFoundError) else None
        raise NotRebuilt(text, code=code) from error


def _read_storage(stream: io.BufferedIOBase, size: int) -> Any:
    import torch

    storage = torch.UntypedStorage(size, device="cpu")
    if size >= 2 * _HUGE_PAGE_BYTES and sys.platform == "linux":
        # As NumPy does. Faults on small pages would take longer than the copy.
        skipped = -storage.data_ptr() % _HUGE_PAGE_BYTES
        start, length = storage.data_ptr() + skipped, size - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    if stream.readinto(_memory_of(storage)) < size:
        raise EOFError("the data ended early")
    return storage
