"""Pickling users' values so that they make sense in a process on another machine.

The bytes of tensors stay out of the pickle, which spares copying them at both ends.
"""

from __future__ import annotations

import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

_PULL_THE_STATE = "Take its weights instead, as in `state = model.state_dict()`"


def _storage(index: int, dtype: Any) -> None:
    """Only a name in the pickle, for which `Unpickler` has a method. So is the next."""


def _cell_globals() -> None:
    pass


def _code(marshalled: bytes, lines: list[str]) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    if lines:  # with no time, so that the cache does not look for the file
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


class CellGlobals(dict[str, Any]):
    """Of a pushed function: what it took from the notebook, and behind that the rank's own."""

    def __init__(self, behind: Mapping[str, Any]) -> None:
        self._behind = behind

    def __missing__(self, name: str) -> Any:
        return self._behind[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._behind


class _NotebookGlobals(dict[str, Any]):
    def __reduce__(self) -> Any:
        return _cell_globals, (), None, None, iter(self.items())


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, same_python: bool, wholes: Iterator[Any] | None = None) -> None:
        """Without `wholes` to take their places in turn, DTensors are only listed."""
        super().__init__(file, protocol=5)
        self.storages: list[Any] = []
        self.sharded: list[Any] = []
        self._indexes: dict[int, int] = {}
        self._same_python, self._wholes = same_python, wholes

    def mark_cell_globals(self, namespace: Mapping[str, Any]) -> None:
        self.globals_ref[id(namespace)] = _NotebookGlobals()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType) and not self._same_python:
            raise TypeError(
                f"it holds the code of `{value.co_name}`, and the notebook and the ranks run "
                "different versions of Python. Define it in a cell on each side"
            )
        if isinstance(value, types.CodeType):
            return self._reduce_code(value)
        if not (torch := sys.modules.get("torch")):
            return super().reducer_override(value)
        if isinstance(value, torch.nn.parallel.DistributedDataParallel):
            raise TypeError(
                "a DDP model needs its process group. Pull what it wraps, after "
                "`%spmd inner = model.module`"
            )
        if type(value).__name__ in ("ProcessGroup", "FSDPState"):
            raise TypeError(f"it holds a process group. {_PULL_THE_STATE}")
        if isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor":
            return self._reduce_sharded(value)
        # A slice would bring all of its storage along.
        if type(value) is torch.Tensor and _is_small_view(value):
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        # Every tensor is pickled through its storage, so this reaches those inside models too.
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return self._reduce_storage(value, getattr(value, "_untyped_storage", value))
        return super().reducer_override(value)

    def _reduce_code(self, code: types.CodeType) -> Any:
        """With its cell's lines, for tracebacks and pdb."""
        name = code.co_filename
        return _code, (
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
        if (index := self._indexes.setdefault(storage._cdata, len(self.storages))) == len(
            self.storages
        ):
            self.storages.append(storage)
        return _storage, (index, None if value is storage else value.dtype)


class PlainPickler(Pickler):
    """For a notebook of a version that reads nothing but pickles."""

    def _reduce_code(self, code: types.CodeType) -> Any:
        return NotImplemented

    def _reduce_sharded(self, tensor: Any) -> Any:
        raise TypeError("it is sharded. Upgrade jupyter_spmd, or pull its full_tensor()")

    def _reduce_storage(self, value: Any, storage: Any) -> Any:
        stays = storage.device.type in ("cpu", "meta")
        return NotImplemented if stays else value.cpu().__reduce__()


def _is_small_view(tensor: Any) -> bool:
    dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_nested
    return bool(dense and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes)


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, namespace: Mapping[str, Any]) -> None:
        super().__init__(file)
        storages: list[Any] = []

        # Not methods: the memo keeps them, and a cycle would keep the tensors' memory.
        def storage(index: int, dtype: Any) -> Any:
            if dtype is None:
                return storages[index]
            typed = sys.modules["torch"].TypedStorage
            return typed(wrap_storage=storages[index], dtype=dtype, _internal=True)

        self.storages = storages
        self._ours = {"_storage": storage, "_cell_globals": lambda: CellGlobals(namespace)}

    def find_class(self, module: str, name: str) -> Any:
        ours = self._ours.get(name) if module == __name__ else None
        return ours or super().find_class(module, name)
