"""What recovery needs from gloo and from NCCL, behind one interface."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .reports import Collective

_C10D: Any = torch._C._distributed_c10d
_UNUSED_TAG = 0x5BD00000
_ABORT_PATIENCE_S = 30
_LOST_CONNECTION = re.compile(
    r"pair closure|communicator was aborted"
    r"|(gloo|NCCL).*(closed by peer|reset by peer|Broken pipe|remote process exited)",
    re.DOTALL,
)
_TIMED_OUT = re.compile(r"gloo.*Timed out waiting|monitoredBarrier")


class Backend:
    """A kind of backend that can be neither freed nor healed, and the base of those that can."""

    healable = False
    counts_p2p = False  # in its sequence number
    # Whether a freed operation returns as if it had worked, so that the rank has to be stopped.
    fails_silently = False

    def sequence_number(self, backend: Any) -> int:
        return int(backend._get_sequence_number_for_group()) if self.healable else 0

    def free(self, backends: Sequence[Any]) -> None:
        """End every wait on these. Called from the side thread."""

    def options_like(self, backend: Any) -> Any:
        return None

    def recorded(self) -> bytes:
        """The Flight Recorder's entries, as JSON."""
        return b"{}"


class Gloo(Backend):
    healable = counts_p2p = True

    def free(self, backends: Sequence[Any]) -> None:
        """`abort` does nothing here. But a receive that times out closes all of the connections."""
        for backend in backends:
            for device in range(len(backend.options._devices)):  # the tag picks the device
                for peer in set(range(backend.size())) - {backend.rank()}:
                    try:
                        work = backend.recv([torch.empty(1)], peer, _UNUSED_TAG + device)
                        work.wait(timedelta(milliseconds=1))
                    except RuntimeError as error:
                        if _TIMED_OUT.search(str(error)):  # otherwise that peer had closed first
                            break

    def recorded(self) -> bytes:
        return _dump("_dump_fr_trace_json", entries=True)


class Nccl(Backend):
    healable = fails_silently = True

    def free(self, backends: Sequence[Any]) -> None:
        def abort() -> None:
            # As one NCCL group call, or communicators that wait for each other would deadlock.
            backends[0]._group_start()
            try:
                for backend in reversed(backends):
                    backend.abort()
            finally:
                backends[0]._group_end()

        aborting = threading.Thread(target=abort, name="spmd-abort", daemon=True)
        aborting.start()
        aborting.join(_ABORT_PATIENCE_S)  # an abort can itself hang

    def options_like(self, backend: Any) -> Any:
        """Without `split_from`, which names a communicator that has been aborted."""
        options = _C10D.ProcessGroupNCCL.Options()
        options.is_high_priority_stream = backend.options.is_high_priority_stream
        options.config, options._timeout = backend.options.config, backend.options._timeout
        return options

    def recorded(self) -> bytes:
        return _dump("_dump_nccl_trace_json", entries=True)


_KINDS = {"gloo": Gloo(), "nccl": Nccl()}


def kind(name: str) -> Backend:
    return _KINDS.get(name, Backend())


def backends_of(group: dist.ProcessGroup) -> dict[str, Any]:
    """By name. A group may have one for each kind of device."""
    found = (group._get_backend(device) for device in group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {each.name(): each for each in (getattr(b, "wrapped_pg", b) for b in found)}


def gloo_pending() -> dict[str, bool]:
    """For each gloo backend that has ever had a collective, whether its last is unfinished."""
    return _pending_in(_dump("_dump_fr_trace_json", entries=False))


@functools.lru_cache(1)
def _pending_in(dump: bytes) -> dict[str, bool]:
    status = json.loads(dump).get("pg_status", {})
    return {
        backend: counts["last_enqueued_collective"] != counts["last_completed_collective"]
        for backend, counts in status.items()
    }


def unfinished(name: str, keys: Mapping[str, str], since_ns: int) -> Iterator[Collective]:
    """The oldest of each group. `keys` are by the groups' names, which earlier ones had too."""
    left = dict(keys)
    for entry in json.loads(kind(name).recorded()).get("entries", ()):
        operation = entry["profiling_name"].partition(":")[2]
        if entry.get("retired") or entry.get("is_p2p") or operation == "coalesced":
            continue
        if entry["time_created_ns"] > since_ns and (key := left.pop(entry["process_group"][0], "")):
            yield Collective(f"{key}/{name}", entry["collective_seq_id"], operation)


def _dump(function: str, entries: bool) -> bytes:
    with contextlib.suppress(AttributeError):  # older releases record nothing for gloo
        return bytes(getattr(_C10D, function)(entries, False))
    return b"{}"


def lost_connection(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)[:5000]))


def timed_out(error: BaseException) -> bool:
    """After which gloo has closed the group's connections, and NCCL's may be in any state."""
    return isinstance(error, dist.DistBackendError) or (
        isinstance(error, RuntimeError) and bool(_TIMED_OUT.search(str(error)[:5000]))
    )
