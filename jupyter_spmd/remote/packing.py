"""Pickling a rank's variables for the notebook."""

from __future__ import annotations

import io
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from ..protocol.errors import SpmdError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    same_python = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType) and not self.same_python:
            raise TypeError(
                f"it holds the code of `{value.co_name}`, and the notebook does not run the ranks' "
                f"Python {sys.version_info.major}.{sys.version_info.minor}"
            )
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.nn.parallel.DistributedDataParallel):
            raise TypeError(
                "a DDP model needs its process group. Pull what it wraps, after "
                "`%spmd inner = model.module`"
            )
        # A slice would bring all of its storage along.
        if torch and type(value) is torch.Tensor and _is_small_view(value):
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        # Every tensor is pickled through its storage, so this reaches those inside models too.
        if torch and isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            storage = getattr(value, "_untyped_storage", value)
            if storage.device.type not in ("cpu", "meta"):
                return value.cpu().__reduce__()
        return super().reducer_override(value)


def _is_small_view(tensor: Any) -> bool:
    dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_nested
    return bool(dense and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes)


def pack(
    namespace: Mapping[str, Any], names: Sequence[str], same_python: bool
) -> tuple[memoryview, tuple[int, ...]]:
    """The pickles, end to end, and the size of each."""
    if missing := [name for name in names if name not in namespace]:
        raise SpmdError(f"`{'`, `'.join(missing)}` is not defined")
    buffer, sizes = io.BytesIO(), []
    for name in names:
        start = buffer.tell()
        pickler = _Pickler(buffer, protocol=5)
        pickler.same_python = same_python
        try:
            pickler.dump(namespace[name])
        except Exception as error:  # the value's own __reduce__ may raise anything
            raise SpmdError(f"`{name}` cannot be pickled: {error}") from error
        sizes.append(buffer.tell() - start)
    return buffer.getbuffer(), tuple(sizes)
