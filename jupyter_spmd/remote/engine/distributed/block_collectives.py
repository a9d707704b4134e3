"""Keeping what is typed at one rank's debugger from communicating.

Its peers are somewhere else, so such a collective would hang, or pair with another and abort.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import TorchDispatchMode

from ....protocol.ranks import Ranks, name_ranks


class OnlyAmong(TorchDispatchMode):
    """Every collective passes the dispatcher, also those that DDP and DTensor start."""

    supports_higher_order_operators = True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ranks = ranks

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
            raise RuntimeError(
                f"That was stopped before its {func.__name__.partition('.')[0].strip('_')}, in "
                f"which {name_ranks(absent)} would take no part. With them stopped too, "
                "`all COMMAND` runs it on all. A DDP model's .module and a DTensor's .to_local() "
                "need no other rank."
            )
        return func(*args, **(kwargs or {}))


def _members(group: Any) -> Ranks:
    if isinstance(group, str):
        group = torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return frozenset(c10d._world.pg_group_ranks.get(group) or range(dist.get_world_size()))
