"""Saying at once what will not be recovered, so that recovery is never off in silence."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any, NamedTuple

import torch

from ..patches import Torch
from ..runtime import stdio
from . import backends, torch_releases
from .op_counters import GroupTrackers
from .wrapping import around

_OLDEST_TESTED = "2.9"
_C10D = "torch.distributed.distributed_c10d"
_FSDP = "torch.distributed.fsdp._fully_shard"


class _Need(NamedTuple):
    """Private parts of torch, and what is lost without them."""

    module: str  # it is checked once this has been imported
    owner: str
    names: str
    loss: str
    backend: str = ""  # it matters only for a group of this kind


_BINDINGS = "torch._C._distributed_c10d"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_DDP = "DistributedDataParallel"
_DDP_HELPERS = "_remove_autograd_hooks _build_debug_param_to_name_mapping _ddp_init_helper"
_NO_RELEASE = "ranks that wait are not released"
_NO_COMPARING = "collectives of different kinds are released only by an interrupt"
_EARLY_ABORT = "collectives that could still finish may be aborted"
_NEEDS = (
    _Need(_C10D, "", "_abort_process_group _new_process_group_helper", "groups are not healed"),
    _Need(_C10D, _BINDINGS, "_dump_fr_trace_json", _NO_COMPARING, "gloo"),
    _Need(_C10D, _BINDINGS, "_dump_nccl_trace_json", _EARLY_ABORT, "nccl"),
    _Need(_C10D, "ProcessGroupNCCL", "abort", _NO_RELEASE, "nccl"),
    _Need(_C10D, "ProcessGroupNCCL", "get_error", "NCCL's errors show only as timeouts", "nccl"),
    _Need(_C10D, "ProcessGroupNCCL2", "abort comm_ptr", _NO_RELEASE, "nccl2"),
    _Need("torch.nn.parallel", _DDP, _DDP_HELPERS, "DDP models are not healed"),
    _Need(f"{_FSDP}._fsdp_state", "", "FSDPState", "FSDP2 models are not healed"),
    _Need(f"{_FSDP}._fsdp_param_group", "FSDPParamGroup", "_to_sharded", "FSDP2 is not healed"),
    _Need(_SCHEDULES, "", "_PipelineSchedule", "pipeline schedules are not healed"),
)


class Gaps:
    """Each warning comes once in a rank's life. Only the main thread calls this."""

    def __init__(self, trackers: GroupTrackers) -> None:
        self._trackers = trackers
        self._said: set[str] = set()
        self._unchecked = list(_NEEDS)
        self._graphs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._communicating: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_symmetric_memory = False

    def install(self) -> None:
        Torch.CAPTURE_BEGIN.wrap(around(self.capture_begin))
        Torch.CAPTURE_END.wrap(around(self.capture_end))
        Torch.GRAPH_RESET.wrap(around(self._reset))
        Torch.SYMMETRIC_MEMORY.wrap(lambda plain: staticmethod(around(self.rendezvous)(plain)))

    @property
    def unhealable(self) -> str:
        if self._communicating:
            return "a CUDA graph has captured their collectives"
        return "symmetric memory uses them" if self._has_symmetric_memory else ""

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            stdio.warn(text)

    def check_torch(self) -> None:
        """For the groups that exist, and the parts of torch that have been imported so far."""
        if not (kinds := {tracker.kind.name for tracker in self._trackers}):
            return
        for need in list(self._unchecked):
            if need.module in sys.modules and need.backend in ("", *kinds):
                self._unchecked.remove(need)
                if missing := _missing(need):
                    self.say(f"torch {torch.__version__} has no {missing}, so {need.loss}.")

    def check_new_group(self) -> None:
        if torch.__version__ < _OLDEST_TESTED:
            self.say(
                f"recovery needs torch {_OLDEST_TESTED} or later in full. With {torch.__version__},"
                " FSDP2 and pipelines may not heal, and a hang may need %spmd_restart."
            )
        self.check_torch()
        for tracker in self._trackers:
            if not tracker.kind.healable:
                self.say(
                    f"recovery does not know the {tracker.kind.name} backend. Ranks that wait in "
                    "it are not released, and its groups are not healed."
                )
            elif tracker.kind.is_queued:
                self._check_settings()
            needs_revoke = isinstance(tracker.kind, backends.Nccl2)
            if needs_revoke and not torch_releases.nccl_with("ncclCommRevoke"):
                self.say(
                    "this NCCL has no ncclCommRevoke, so ranks that wait in a first message, or "
                    "in one of several groups, may not be released."
                )

    def _check_settings(self) -> None:
        setting = os.environ.get
        size = setting("TORCH_FR_BUFFER_SIZE") or setting("TORCH_NCCL_TRACE_BUFFER_SIZE")
        if size and size.strip() == "0":
            self.say(
                "torch's Flight Recorder is off, so collectives that differ are not found, and "
                "some that could still finish may be aborted. Unset TORCH_FR_BUFFER_SIZE and "
                "TORCH_NCCL_TRACE_BUFFER_SIZE."
            )
        if (mode := setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3").strip()) != "0":
            self.say(
                f"with TORCH_NCCL_ASYNC_ERROR_HANDLING={mode}, an error in NCCL can end a rank or "
                "damage its model. Set it to 0 before init_process_group."
            )

    def capture_begin(self, original: Any, graph: Any, *arguments: Any, **options: Any) -> Any:
        self._graphs[graph] = self._trackers.queued_counts()
        return original(graph, *arguments, **options)

    def capture_end(self, original: Any, graph: Any) -> Any:
        original(graph)
        counts = self._trackers.queued_counts()
        if self._graphs.pop(graph, counts) != counts:
            self._communicating.add(graph)
            self.say(
                "a CUDA graph has captured a collective. While it exists, ranks that wait in "
                "its replay are released only by an interrupt, and groups are not healed."
            )

    def _reset(self, original: Any, graph: Any) -> None:
        self._communicating.discard(graph)
        original(graph)

    def rendezvous(self, original: Any, *arguments: Any, **options: Any) -> Any:
        self.say("ranks that wait in symmetric memory are not released, nor groups healed.")
        made = original(*arguments, **options)
        self._has_symmetric_memory |= made is not None
        return made


def _missing(need: _Need) -> str:
    for name in need.names.split():
        path = [*filter(None, need.owner.split(".")), name]
        try:
            functools.reduce(getattr, path, sys.modules[need.module])
        except AttributeError:
            return ".".join(path[-2:])
    return ""
