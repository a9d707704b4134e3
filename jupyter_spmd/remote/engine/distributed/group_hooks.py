"""Standing between the user's code and torch as groups are made and destroyed."""

from __future__ import annotations

import contextlib
import inspect
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ..patches import Torch
from ..runtime import stdio
from ..runtime.interrupts import InterruptGate
from . import backends, sockets, torch_releases
from .connections import Connections
from .gaps import Gaps
from .gpu_waits import Gpu
from .wrapping import around

# A running collective's timeout cannot be put off for a debugger. So torch gets about the longest
# that fits its 32-bit milliseconds, and the hub enforces the user's own.
_NO_TIMEOUT = timedelta(days=24)
_SHARED_GPU = "Duplicate GPU"
_ONE_GPU_EACH = "NCCL could not connect, as ranks share a GPU. Give each rank its own"


class Groups:
    """Only a default group of all ranks, under their own numbers, is kept track of and healed."""

    def __init__(
        self, gate: InterruptGate, gpu: Gpu, hand_over: Callable[[dist.ProcessGroup], None]
    ) -> None:
        self._gpu, self._hand_over = gpu, hand_over
        self._destroyed: Callable[[], dist.ProcessGroup | None] = lambda: None  # the default group
        self.epoch_began = 0  # in nanoseconds
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.connections = Connections(gate)
        self.trackers = self.connections.trackers
        self.gaps = Gaps(self.trackers)
        self.broken = ""  # why the groups were closed for good
        self._left_open: set[sockets.Socket] = set()  # by groups that were destroyed
        self.task = self._attempt = self._initialised_in = 0
        self._splits: Counter[str] = Counter()  # of each group, since the default one was made
        self._settings: dict[str, Any] = {}
        self.plain_init: Any = dist.init_process_group
        self.plain_destroy = dist.destroy_process_group

    def install(self) -> None:
        self.trackers.install()
        self.gaps.install()
        for patch, ours in {
            Torch.INIT: self.init_process_group,
            Torch.NEW_GROUP: self.new_group,
            Torch.SPLIT_GROUP: self.split_group,
            Torch.DESTROY: self.destroy_process_group,
            Torch.GROUP_HELPER: self._make_group,
            Torch.CHECKING_WRAPPER: self._make_checker,
            Torch.SET_TIMEOUT: self._set_timeout,
        }.items():
            patch.wrap(around(ours), also_in="torch.distributed")
        Torch.OWN_SET_TIMEOUT.wrap(around(self._set_own_timeout))

    def begin_task(self, task: int) -> None:
        self.task, self._attempt = task, 0
        self.connections.forget_store()
        self.trackers.destroyed = []

    def begin_epoch(self, tracked: bool = True) -> None:
        self._attempt += 1
        self.epoch_began = time.time_ns()
        self._splits.clear()
        self.trackers.epoch = f"{self.task}.{self._attempt}" if tracked else ""
        self.trackers.rebuilt_at.clear()
        self.connections.gloo_sockets, self.broken = {}, ""

    def init_process_group(self, original: Any, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **options)
        call.apply_defaults()
        settings = _normalised(call.arguments)
        if dist.is_initialized():
            return self._initialise_again(settings, lambda: original(*arguments, **options))
        own_place = (settings["rank"], settings["world_size"]) == (self.rank, self.world_size)
        tracked = own_place and all(kind.healable for kind in settings["backend"])
        self._left_open.update(self.connections.gloo_sockets)
        alike = tracked and settings["backend"] == self._settings.get("backend")
        self.begin_epoch(tracked)
        self._settings, self._initialised_in = settings, self.task
        if not tracked:
            self.connections.rearm()
        everyone = list(range(self.world_size))
        joined = self.connections.joined("0", everyone, settings["timeout"], everyone)
        with joined if tracked else self.connections.opening():
            c10d._world.group_count = 0  # a failed attempt leaves it raised
            made = original(*arguments, **options)
            self._retire_predecessors(alike)
        if not own_place and dist.get_world_size() > 1:
            stdio.warn(
                "this group is not all ranks under their own numbers. Ranks that wait in it "
                "are released only by an interrupt, and it is not healed."
            )
        self.gaps.check_new_group()
        return made

    def _retire_predecessors(self, alike: bool) -> None:
        """A destroyed gloo group would go on working, and nothing would free its waiters."""
        sockets.cut(self._left_open)
        self._left_open = set()
        if alike and (held := self._destroyed()):
            self._hand_over(held)
        self._destroyed = lambda: None

    def _initialise_again(self, settings: dict[str, Any], original: Callable[[], Any]) -> Any:
        changed = [name for name, value in settings.items() if value != self._settings.get(name)]
        if not changed and not self.broken and self._initialised_in != self.task:
            self._initialised_in = self.task  # a second call in one cell fails, as in a script
            print("init_process_group: kept the live group, which has these same arguments.")
            return None
        try:
            return original()
        except ValueError as error:
            differs = f" The live group has another {' and '.join(changed)}." if changed else ""
            way_out = "Call torch.distributed.destroy_process_group() first, or %spmd_restart."
            error.args = (f"{error}{differs} {way_out}",)
            raise

    def destroy_process_group(self, original: Any, *arguments: Any, **options: Any) -> None:
        if self.trackers.queued_counts() and self._gpu.is_usable:
            self._gpu.wait_for_device()  # torch would too, with a lock that an abort needs
        self.connections.wait_for_aborts()
        list(self.trackers)  # so that each group's last counters are kept
        if self.trackers.epoch and not self.broken and dist.is_initialized():
            self._destroyed = weakref.ref(c10d._get_default_group())
        is_aborted = any(each.is_closed and each.kind.is_queued for each in self.trackers)
        if is_aborted and not (arguments or options):  # or torch logs a C++ stack for each
            torch_releases.discard_groups(original)
        else:
            original(*arguments, **options)
        self.trackers.close_destroyed()

    def _set_timeout(self, original: Any, timeout: timedelta, group: Any = None) -> None:
        if not self.trackers.epoch:
            original(timeout, group)
            return
        original(_NO_TIMEOUT, group)  # which checks the group
        self.trackers.set_timeout(group or c10d._get_default_group(), timeout)

    def _set_own_timeout(self, original: Any, group: Any, timeout: timedelta) -> None:
        self._set_timeout(lambda timeout, group: original(group, timeout), timeout, group)

    def new_group(self, original: Any, *arguments: Any, **options: Any) -> Any:
        made = original(*arguments, **options)
        self.gaps.check_new_group()
        return made

    def split_group(self, original: Any, *arguments: Any, **options: Any) -> Any:
        """A device mesh calls this when the device is bound. It bypasses torch's helper."""
        if not (self.trackers.epoch and dist.is_initialized()):
            return original(*arguments, **options)
        call = inspect.signature(original).bind(*arguments, **options).arguments
        parent = call.get("parent_pg") or c10d._get_default_group()
        if not (callers := list(c10d._world.pg_group_ranks.get(parent, ()))):
            return original(*arguments, **options)  # which says what is wrong
        timeout = call.get("timeout") or c10d._get_default_timeout(dist.get_backend(parent))
        self._splits[parent.group_name] += 1
        name = f"{parent.group_name}/split/{self._splits[parent.group_name]}"
        with self.connections.joined(name, [], timeout, callers), self._noting_gloo(parent):
            made = original(**call | {"timeout": _NO_TIMEOUT})
            if isinstance(made, dist.ProcessGroup):
                self.trackers.set_timeout(made, timeout)
        return made

    def _make_checker(self, original: Any, *arguments: Any, **options: Any) -> Any:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL gives each group a hidden one of gloo's."""
        with self._noting_gloo(None):
            return original(*arguments, **options)

    @contextlib.contextmanager
    def _noting_gloo(self, parent: dist.ProcessGroup | None) -> Iterator[None]:
        before = sockets.open_sockets()
        yield
        if not (parent and _has_connected_queue(parent)):
            self.connections.note_gloo(before, ())

    def _make_group(self, original: Any, *arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **options)
        call = bound.arguments
        kinds = backends.kinds_named(call["backend"])
        if not (self.trackers.epoch and all(kind.healable for kind in kinds)):
            return self._make(lambda: original(*arguments, **options), None)
        members, timeout = call["global_ranks_in_group"], call.get("timeout")
        is_queued = any(kind.is_queued for kind in kinds)
        is_member = not members or self.rank in members
        callers = self._callers(call) if is_queued else members
        if isinstance(timeout, timedelta):
            self._defer_timeout(call, is_queued)
        device = self._open_gpu(call.get("device_id")) if is_queued and is_member else None
        connections = self.connections
        with contextlib.ExitStack() as stack:
            if not connections.is_opening and self.rank in callers:
                name = call["group_name"]
                stack.enter_context(connections.joined(name, members, timeout, callers))
            elif is_queued and connections.joining:
                # NCCL's first connection cannot be ended, and a peer may have failed by now.
                connections.meet(f"{connections.joining.group}/connect", self.world_size)
            return self._make(lambda: original(*bound.args, **bound.kwargs), device, members)

    def _callers(self, call: dict[str, Any]) -> list[int]:
        """With a bound device, torch splits the default group, in which all ranks take part."""
        splits = dist.is_initialized() and _has_connected_queue(c10d._get_default_group())
        if splits and not getattr(call.get("backend_options"), "lazy_init", False):
            return list(range(self.world_size))
        return list(call["global_ranks_in_group"])

    def _defer_timeout(self, call: dict[str, Any], is_queued: bool) -> None:
        self.trackers.timeouts[call["group_name"]], call["timeout"] = call["timeout"], _NO_TIMEOUT
        if options := call.get("backend_options"):
            options._timeout = _NO_TIMEOUT  # torch warns if the two differ
        if is_queued:
            call["store"].set_timeout(_NO_TIMEOUT)  # NCCL waits there for a peer's address

    def _open_gpu(self, asked: torch.device | None) -> torch.device | None:
        """Making the context may fail on one rank, which has to show before its peers connect."""
        if not torch.cuda.is_available():
            return None  # torch says so
        torch.empty(1, device=(device := asked or self._gpu.for_connecting()))
        return device

    def _make(
        self, helper: Callable[[], Any], device: torch.device | None, members: Sequence[int] = ()
    ) -> Any:
        before = sockets.open_sockets()
        try:
            group, _ = made = helper()
        except RuntimeError as error:
            if _SHARED_GPU in str(error):
                self.gaps.say(f"{_ONE_GPU_EACH}, or use gloo.")
            raise
        if isinstance(group, dist.ProcessGroup):
            if not _has_connected_queue(group):
                self.connections.note_gloo(before, members)
            for kind, backend in backends.backends_of(group).items():
                if device:
                    self._connect(kind, group, backend, device)
        return made

    def _connect(
        self, kind: backends.Backend, group: dist.ProcessGroup, backend: Any, device: torch.device
    ) -> None:
        try:
            kind.connect(group, backend, device)
        except dist.DistBackendError as error:
            if _SHARED_GPU not in str(error):
                raise
            # The code may go on to choose other devices, or use the group only on the CPU.
            self.gaps.say(f"{_ONE_GPU_EACH}. A wait for its first connection cannot be released.")


def _has_connected_queue(group: dist.ProcessGroup) -> bool:
    """Whether torch has connected NCCL by itself, whose sockets cannot be told from gloo's."""
    is_bound = group.bound_device_id is not None
    return is_bound and any(kind.is_queued for kind in backends.backends_of(group))


def _normalised(arguments: dict[str, Any]) -> dict[str, Any]:
    """So that leaving an argument out equals giving its value."""
    settings = arguments | {"backend": backends.kinds_named(arguments["backend"])}
    settings["init_method"] = arguments["init_method"] or "env://"
    settings["pg_options"] = type(arguments["pg_options"])
    for name in ("rank", "world_size"):
        if settings[name] == -1:
            settings[name] = int(os.environ.get(name.upper(), -1))
    settings["device_id"] = getattr(arguments.get("device_id"), "index", arguments.get("device_id"))
    return settings
