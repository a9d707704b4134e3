"""How gloo, NCCL and unknown backends each count, connect, abort and report errors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import re
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import torch_releases

_UNUSED_TAG = 0x5BD00000
_NOTICE_S = 0.05  # for a thread that is connecting to see NCCL's abort flag
_LOST_CONNECTION = re.compile(
    r"pair closure|communicator was aborted|NCCL not initialized"
    r"|(gloo|NCCL).*(closed by peer|reset by peer|Broken pipe|remote process exited)",
    re.DOTALL,
)
_TIMED_OUT = re.compile(r"gloo.*Timed out waiting|monitoredBarrier")


class Backend:
    """A kind of backend that can be neither unblocked nor healed, and the base of those that can.

    The methods take torch's own objects of that kind, of which a group has one for each device.
    """

    healable = False
    counts_p2p = False  # in its sequence number
    # Whether its calls return once they are queued on the GPU, and after an abort as if done.
    is_queued = False
    # How long a thread has to stay in one call to count as waiting, where only time can tell.
    settle_time = 0.0

    def __init__(self, name: str) -> None:
        self.name = name

    def sequence_number(self, backend: Any) -> int:
        return int(backend._get_sequence_number_for_group()) if self.healable else 0

    def may_be_pending(self) -> bool:
        """Whether any group of this kind may have an unfinished collective."""
        return True

    def has_failed(self, backend: Any) -> bool:
        return False

    def connect(self, group: dist.ProcessGroup, backend: Any, device: torch.device) -> None:
        """Do now what the first collective would do. All members of the new group are here."""

    def connects_pairs(self, group: dist.ProcessGroup) -> bool:
        """Whether a first send or receive waits for its peer where no abort reaches."""
        return False

    def forget_batch(self, backend: Any, error: Exception) -> None:
        """This thread's batch of messages has ended with that error."""

    def abort(self, backends: Sequence[Any]) -> list[threading.Event]:
        """End every wait on these, from the side thread. Each event is set as an abort returns."""
        return []

    def retire(self) -> None:
        """All groups of this kind have been aborted."""

    def dispose(self, backend: Any) -> None:
        """Its abort has returned, and torch has forgotten its group. A traceback may not have."""

    def options_like(self, backend: Any) -> Any:
        return None

    def recorded(self) -> bytes:
        """The Flight Recorder's entries, as JSON."""
        return torch_releases.dump_record(self.name, entries=True) if self.healable else b"{}"


class Gloo(Backend):
    healable = counts_p2p = True
    _retired: frozenset[str] = frozenset()  # as the Flight Recorder names them

    def may_be_pending(self) -> bool:
        recorded = _last_is_unfinished(torch_releases.dump_record(self.name, entries=False))
        return not recorded or any(recorded[each] for each in recorded.keys() - self._retired)

    def retire(self) -> None:
        self._retired = frozenset(_last_is_unfinished(torch_releases.dump_record(self.name, False)))

    def abort(self, backends: Sequence[Any]) -> list[threading.Event]:
        """`abort` does nothing here. But a receive that times out closes all of the connections."""
        for backend in backends:
            for device in range(len(backend.options._devices)):  # the tag picks the device
                for peer in set(range(backend.size())) - {backend.rank()}:
                    try:
                        work = backend.recv(
                            [torch.empty(1, device="cpu")], peer, _UNUSED_TAG + device
                        )
                        work.wait(timedelta(milliseconds=1))
                    except RuntimeError as error:
                        if _TIMED_OUT.search(str(error)):  # otherwise that peer had closed first
                            break
        return []


class Nccl(Backend):
    """torch's first ProcessGroupNCCL. Without `device_id=`, it connects at first use."""

    healable = is_queued = True
    settle_time = 1.0  # a wait for the GPU spins, and so looks like any other long call

    def has_failed(self, backend: Any) -> bool:
        return torch_releases.has_failed(backend)

    def connect(self, group: dist.ProcessGroup, backend: Any, device: torch.device) -> None:
        """torch can abort a communicator only once it is made, and making it waits for all.

        A collective makes it. Binding the device would too, but that changes how torch makes
        subgroups, and puts the sends to all peers in one queue.
        """
        torch_releases.name_the_members(backend)
        is_lazy = not group.bound_device_id or getattr(backend.options, "lazy_init", False)
        if is_lazy and backend.size() > 1:
            backend.allreduce([torch.zeros(1, device=device)]).wait()

    def connects_pairs(self, group: dist.ProcessGroup) -> bool:
        return not group.bound_device_id

    def forget_batch(self, backend: Any, error: Exception) -> None:
        """When NCCL ends its group call with an error, torch goes on counting it as open.

        It could then make no communicator. So NCCL opens one more, for torch to end.
        """
        is_counted = hasattr(backend, "_group_end") and str(error).startswith("NCCL error in")
        if is_counted and (nccl := torch_releases.nccl_with("ncclGroupStart")):
            nccl.ncclGroupStart()
            backend._group_end()

    def abort(self, backends: Sequence[Any]) -> list[threading.Event]:
        """Each in a thread, since an abort waits for the kernels of all the other groups."""
        return [_in_a_thread(backend.abort) for backend in backends]

    def options_like(self, backend: Any) -> Any:
        """Without `split_from`, which names a communicator that has been aborted."""
        old, options = backend.options, type(backend.options)()
        options.is_high_priority_stream = old.is_high_priority_stream
        options.config, options._timeout = old.config, old._timeout
        return options


class Nccl2(Nccl):
    """ProcessGroupNCCL2, which torch 2.15 and later make for "nccl". It connects at once."""

    def connects_pairs(self, group: dist.ProcessGroup) -> bool:
        return False

    def abort(self, backends: Sequence[Any]) -> list[threading.Event]:
        """Groups that were split from one another share a lock, which each call of NCCL's takes.

        A first message holds it while it waits for its peer, and an abort while it waits for the
        other groups' kernels. So NCCL is first told directly to stop all that is in flight.
        """

        def revoke_and_abort() -> None:
            _revoke([backend.comm_ptr for backend in backends])
            for returned in Nccl.abort(self, backends):
                returned.wait()

        return [_in_a_thread(revoke_and_abort)]

    def dispose(self, backend: Any) -> None:
        backend.shutdown()  # or its destructor warns of a leak, in some later cell


_KINDS = {
    each.name: each for each in (Gloo("gloo"), Nccl("nccl"), Nccl("nccl-legacy"), Nccl2("nccl2"))
}


def kind(name: str) -> Backend:
    return _KINDS.get(name) or Backend(name)


def kinds_named(backend: str | None) -> frozenset[Backend]:
    """What `backend=` asks for. "nccl" may turn out to be any of its implementations."""
    config = c10d.BackendConfig(dist.Backend(backend or "undefined"))
    return frozenset(kind(str(name)) for name in config.get_device_backend_map().values())


def backends_of(group: dist.ProcessGroup) -> dict[Backend, Any]:
    """torch's objects, by their kinds. A group may have one for each kind of device."""
    found = (group._get_backend(device) for device in group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {kind(each.name()): each for each in (getattr(b, "wrapped_pg", b) for b in found)}


def _in_a_thread(abort: Callable[[], None]) -> threading.Event:
    def run() -> None:
        try:
            with contextlib.suppress(RuntimeError):  # CUDA has failed, which the counters report
                abort()
        finally:
            returned.set()

    returned = threading.Event()
    threading.Thread(target=run, name="spmd-abort", daemon=True).start()
    return returned


def _revoke(communicators: list[int]) -> None:
    """Unlike an abort, it frees nothing. Their abort flags stay up until the group call ends."""
    if nccl := torch_releases.nccl_with("ncclCommRevoke"):  # from NCCL 2.28
        nccl.ncclGroupStart()
        for address in communicators:
            nccl.ncclCommRevoke(ctypes.c_void_p(address), 0)
        time.sleep(_NOTICE_S)
        nccl.ncclGroupEnd()


@functools.lru_cache(1)
def _last_is_unfinished(dump: bytes) -> dict[str, bool]:
    """For each backend that has ever had a collective."""
    status = json.loads(dump).get("pg_status", {})
    return {
        backend: counts["last_enqueued_collective"] != counts["last_completed_collective"]
        for backend, counts in status.items()
    }


def lost_connection(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(str(error)[:5000]))


def timed_out(error: BaseException) -> bool:
    """After which gloo has closed the group's connections, and NCCL's may be in any state."""
    return isinstance(error, dist.DistBackendError) or (
        isinstance(error, RuntimeError) and bool(_TIMED_OUT.search(str(error)[:5000]))
    )
