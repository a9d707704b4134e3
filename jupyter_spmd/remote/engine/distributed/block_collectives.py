"""Keeping code that only some ranks run, in a debugger or a visit, from communicating.

Its peers are somewhere else, so such a collective would hang, or pair with another and abort.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import TorchDispatchMode

from ....protocol.ranks import Ranks, name_ranks

_IN_A_DEBUGGER = "With them stopped too, `all COMMAND` runs it on all."
_IN_A_VISIT = "With at=step, it can run on all ranks of the group."


class OnlyAmong(TorchDispatchMode):
    """Every collective passes the dispatcher, also those that DDP and DTensor start."""

    supports_higher_order_operators = True

    def __init__(self, ranks: Ranks, in_debugger: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ranks, self._in_debugger = ranks, in_debugger

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """`with` alone would also set flags of the whole process, which the compiler reads."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first command would wait for dynamo's import

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(each.__name__ == "DTensor" for each in types):
            return NotImplemented  # it then runs, and its own calls come back here
        names = (each.name for each in getattr(getattr(func, "_schema", None), "arguments", ()))
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        group = given.get("process_group", given.get("group_name"))
        if group is not None and (absent := _members(group) - self._ranks):
            who, way_out = name_ranks(absent), _IN_A_DEBUGGER
            if not self._in_debugger:  # one text for all ranks, so that it is shown once
                who, way_out = "other ranks", _IN_A_VISIT
            raise RuntimeError(
                f"That was stopped before its {func.__name__.partition('.')[0].strip('_')}, in "
                f"which {who} would take no part. {way_out} A DDP model's "
                ".module and a DTensor's .to_local() need no other rank."
            )
        return func(*args, **(kwargs or {}))


def _members(group: Any) -> Ranks:
    if isinstance(group, str):
        group = torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return frozenset(c10d._world.pg_group_ranks.get(group) or range(dist.get_world_size()))
