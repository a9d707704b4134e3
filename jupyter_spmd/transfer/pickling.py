"""Pickling users' values so that they make sense in a process on another machine.

The bytes of tensors stay out of the pickle, which spares copying them at both ends.
"""

from __future__ import annotations

import linecache
import marshal
import os
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

import cloudpickle

from . import unpickling

_PULL_THE_STATE = "Take its weights instead, as in `state = model.state_dict()`"


class _CellGlobals(dict[str, Any]):
    def __reduce__(self) -> Any:
        return unpickling.cell_globals, ()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Collects the storages and the DTensors that it meets."""

    def __init__(self, file: Any, same_python: bool, wholes: Iterator[Any] | None = None) -> None:
        """Without `wholes` to take their places in turn, DTensors are only listed."""
        super().__init__(file, protocol=5)
        self.storages: list[Any] = []
        self.sharded: list[Any] = []
        self._indexes: dict[int, int] = {}
        self._same_python, self._wholes = same_python, wholes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType) and not self._same_python:
            raise TypeError(
                f"it holds the code of `{value.co_name}`, and the notebook and the ranks run "
                "different versions of Python. Define it in a cell on each side"
            )
        if isinstance(value, types.CodeType):
            return self._reduce_code(value)
        if isinstance(value, type) and value not in unpickling.copied_classes:
            unpickling.own_classes.add(value)
        if not (torch := sys.modules.get("torch")):
            return super().reducer_override(value)
        if isinstance(value, torch.nn.parallel.DistributedDataParallel):
            raise TypeError(
                "a DDP model needs its process group. Pull what it wraps, after "
                "`%spmd inner = model.module`"
            )
        # A tensor-parallel model has hooks that would go on expecting DTensors.
        hooked = type(value).__name__ == "DeviceMesh" and self._wholes is not None
        if hooked or type(value).__name__ in ("ProcessGroup", "FSDPState"):
            raise TypeError(f"it holds a process group. {_PULL_THE_STATE}")
        if isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor":
            return self._reduce_sharded(value)
        # A slice would bring all of its storage along.
        if type(value) is torch.Tensor and _is_small_view(value, self._indexes):
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        # Every tensor is pickled through its storage, so this reaches those inside models too.
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return self._reduce_storage(value, getattr(value, "_untyped_storage", value))
        return super().reducer_override(value)

    def _reduce_code(self, code: types.CodeType) -> Any:
        """With its cell's lines, for tracebacks and pdb."""
        name = code.co_filename
        return unpickling.code, (
            marshal.dumps(code),
            [] if os.path.exists(name) else linecache.getlines(name),
        )

    def _reduce_sharded(self, tensor: Any) -> Any:
        if self._wholes is None:
            self.sharded.append(tensor)
            return tuple, ()
        whole, parameter = next(self._wholes), sys.modules["torch"].nn.Parameter
        if isinstance(tensor, parameter):
            whole = parameter(whole, tensor.requires_grad)
        return whole.__reduce_ex__(5)

    def _reduce_storage(self, value: Any, storage: Any) -> Any:
        if storage.device.type == "meta":
            return NotImplemented
        # Views of one storage, such as tied weights, stay so.
        index = self._indexes.setdefault(storage._cdata, len(self.storages))
        if index == len(self.storages):
            self.storages.append(storage)
        return unpickling.storage, (index, None if value is storage else value.dtype)


class PushPickler(Pickler):
    """What cells have defined becomes as if a cell on the ranks had."""

    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, types.FunctionType)
            and value.__globals__.get("__name__") == "__main__"
        ):
            self.globals_ref.setdefault(id(value.__globals__), _CellGlobals())
        # It was pulled from one rank, and each has its own.
        was_pulled = isinstance(value, type) and value in unpickling.copied_classes
        if was_pulled and value.__module__ == "__main__" and "." not in value.__qualname__:
            return unpickling.class_named, (value.__name__,)
        return super().reducer_override(value)


def _is_small_view(tensor: Any, packed: Container[int]) -> bool:
    dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_nested
    if not dense or (storage := tensor.untyped_storage())._cdata in packed:
        return False
    return bool(storage.nbytes() > 2 * tensor.nbytes)
