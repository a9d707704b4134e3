"""Standing between the user's code and torch as groups are made and destroyed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ..interrupts import InterruptGate
from . import sockets
from .accounts import Accounts, group_key
from .meeting import meet
from .reports import Tally

_STORE_TIMEOUT = timedelta(seconds=60)
# A running collective's timeout cannot be put off for a debugger. So torch gets about the longest
# that fits its 32-bit milliseconds, and the hub enforces the user's own.
_NO_TIMEOUT = timedelta(days=24)


class Groups:
    """Only a default group of all ranks, under their own numbers, is kept track of and healed."""

    def __init__(self, gate: InterruptGate, hand_over: Callable[[dist.ProcessGroup], None]) -> None:
        self._gate, self._hand_over = gate, hand_over
        self._destroyed: Callable[[], dist.ProcessGroup | None] = lambda: None  # the default group
        self.epoch_began = 0  # in nanoseconds
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._store_address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self.accounts = Accounts()
        self.joining: Tally | None = None
        self.broken = ""  # why the groups were closed for good
        self.store_sockets: set[sockets.Socket] = set()
        self.gloo_sockets: set[sockets.Socket] = set()
        self._left_open: set[sockets.Socket] = set()  # by groups that were destroyed
        self._sockets_before: set[sockets.Socket] | None = None
        self._task = self._attempt = self._initialised_in = 0
        self._settings: dict[str, Any] = {}
        self.plain_init: Any = dist.init_process_group
        self.plain_destroy = dist.destroy_process_group

    def install(self) -> None:
        self.accounts.install()
        _replace("init_process_group", self._wrap_init)
        _replace("destroy_process_group", self._wrap_destroy)
        _replace("_new_process_group_helper", self._wrap_helper)
        if hasattr(c10d, "_set_pg_timeout"):
            _replace("_set_pg_timeout", self._wrap_set_timeout)
        if hasattr(groups := cast(Any, dist.ProcessGroup), "set_timeout"):
            plain = groups.set_timeout
            deferred = self._wrap_set_timeout(lambda timeout, group: plain(group, timeout))
            groups.set_timeout = lambda group, timeout: deferred(timeout, group)

    def begin_task(self, task: int) -> None:
        self._task, self._attempt = task, 0
        self.accounts.destroyed = []

    def connect_to_store(self) -> dist.TCPStore:
        return dist.TCPStore(*self._store_address, timeout=_STORE_TIMEOUT)

    @functools.cached_property
    def _meeting_store(self) -> dist.TCPStore:
        return self.connect_to_store()

    def sockets_being_opened(self) -> set[sockets.Socket]:
        before = self._sockets_before
        return set() if before is None else sockets.open_sockets() - before

    def begin_epoch(self, tracked: bool = True) -> None:
        self._attempt += 1
        self.epoch_began = time.time_ns()
        self.accounts.epoch = f"{self._task}.{self._attempt}" if tracked else ""
        self.store_sockets, self.gloo_sockets, self.broken = set(), set(), ""

    def rearm(self) -> None:
        self.accounts.freed = Future()

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """Notes the store's connections, and lets all new ones be cut until the block ends."""
        self._sockets_before = sockets.open_sockets()
        try:
            yield
        finally:
            self.store_sockets |= self.sockets_being_opened() - self.gloo_sockets
            self._sockets_before = None

    @contextlib.contextmanager
    def _joined(self, name: str, members: list[int], timeout: timedelta | None) -> Iterator[None]:
        """Enter torch's C++, which no signal reaches, only once all members are known to follow."""

        def give_up() -> bool:
            return self._gate.pending or self.accounts.freed.done()

        key = group_key(self.accounts.epoch, name, members)
        patience = timeout if isinstance(timeout, timedelta) else c10d.default_pg_timeout
        with self._gate.held():
            self.joining = Tally(key, "", frozenset(members), timeout=patience.total_seconds())
            try:
                meet(self._meeting_store, f"spmd/meet/{key}", len(members), give_up)
                with self.connecting():
                    yield
            finally:
                self.joining = None

    def _wrap_init(self, original: Any) -> Any:
        signature = inspect.signature(original)

        def init_process_group(*arguments: Any, **options: Any) -> Any:
            call = signature.bind(*arguments, **options)
            call.apply_defaults()
            settings = _normalised(call.arguments)
            if dist.is_initialized():
                return self._initialise_again(settings, lambda: original(*arguments, **options))
            own_place = (settings["rank"], settings["world_size"]) == (self.rank, self.world_size)
            tracked = own_place and settings["backend"] <= {"gloo", "nccl"}
            self._left_open |= self.gloo_sockets
            alike = tracked and settings["backend"] == self._settings.get("backend")
            self.begin_epoch(tracked)
            self._settings, self._initialised_in = settings, self._task
            if not tracked:
                self.rearm()
            everyone = list(range(self.world_size))
            with self._joined("0", everyone, settings["timeout"]) if tracked else self.connecting():
                c10d._world.group_count = 0  # a failed attempt leaves it raised
                made = original(*arguments, **options)
                self._retire_predecessors(alike)
                return made

        return init_process_group

    def _retire_predecessors(self, alike: bool) -> None:
        """A destroyed gloo group would go on working, and nothing would free its waiters."""
        sockets.cut(self._left_open)
        self._left_open = set()
        if alike and (held := self._destroyed()):
            self._hand_over(held)
        self._destroyed = lambda: None

    def _initialise_again(self, settings: dict[str, Any], original: Callable[[], Any]) -> Any:
        changed = [name for name, value in settings.items() if value != self._settings.get(name)]
        if not changed and not self.broken and self._initialised_in != self._task:
            self._initialised_in = self._task  # a second call in one cell fails, as in a script
            print("init_process_group: kept the live group, which has these same arguments.")
            return None
        try:
            return original()
        except ValueError as error:
            differs = f" The live group has another {' and '.join(changed)}." * bool(changed)
            way_out = "Call torch.distributed.destroy_process_group() first, or %spmd_restart."
            error.args = (f"{error}{differs} {way_out}",)
            raise

    def _wrap_destroy(self, original: Any) -> Any:
        def destroy_process_group(*arguments: Any, **options: Any) -> None:
            list(self.accounts)  # so that each group's last tally is kept
            if self.accounts.epoch and not self.broken and dist.is_initialized():
                self._destroyed = weakref.ref(c10d._get_default_group())
            original(*arguments, **options)
            self.accounts.close_destroyed()

        return destroy_process_group

    def _wrap_set_timeout(self, original: Any) -> Any:
        def _set_pg_timeout(timeout: timedelta, group: Any = None) -> None:
            if not self.accounts.epoch:
                original(timeout, group)
                return
            original(_NO_TIMEOUT, group)  # which checks the group
            self.accounts.set_timeout(group or c10d._get_default_group(), timeout)

        return _set_pg_timeout

    def _defer_timeout(self, call: dict[str, Any]) -> None:
        if not self.accounts.epoch or not isinstance(call.get("timeout"), timedelta):
            return
        if not _backend_names(call["backend"]) <= {"gloo", "nccl"}:
            return
        self.accounts.timeouts[call["group_name"]], call["timeout"] = call["timeout"], _NO_TIMEOUT
        if options := call.get("backend_options"):
            options._timeout = _NO_TIMEOUT  # torch warns if the two differ
        if "nccl" in _backend_names(call["backend"]):
            call["store"].set_timeout(_NO_TIMEOUT)  # NCCL's first collective waits there

    def _wrap_helper(self, original: Any) -> Any:
        signature = inspect.signature(original)

        def _new_process_group_helper(*arguments: Any, **options: Any) -> Any:
            bound = signature.bind(*arguments, **options)
            call = bound.arguments
            members, blocks = call["global_ranks_in_group"], call.get("device_id") is not None
            # NCCL otherwise connects on first use, and code may rely on not waiting here.
            blocks |= "gloo" in _backend_names(call["backend"])
            with contextlib.ExitStack() as stack:
                outermost = self._sockets_before is None
                if outermost and blocks and self.accounts.epoch and self.rank in members:
                    timeout = call.get("timeout")
                    stack.enter_context(self._joined(call["group_name"], members, timeout))
                before = sockets.open_sockets()
                self._defer_timeout(call)
                made = original(*bound.args, **bound.kwargs)
                if "nccl" not in _backend_names(call["backend"]) or call.get("device_id") is None:
                    self.gloo_sockets |= sockets.open_sockets() - before
            return made

        return _new_process_group_helper


def _replace(name: str, wrap: Callable[[Any], Any]) -> None:
    """Also in the modules of torch that have already imported it by name."""
    original = getattr(c10d, name)
    wrapper = functools.wraps(original)(wrap(original))
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.distributed") and vars(module).get(name) is original:
            setattr(module, name, wrapper)


def _backend_names(backend: str | None) -> set[str]:
    config = c10d.BackendConfig(dist.Backend(backend or "undefined"))
    return set(map(str, config.get_device_backend_map().values()))


def _normalised(arguments: dict[str, Any]) -> dict[str, Any]:
    """So that leaving an argument out equals giving its value."""
    settings = arguments | {"backend": _backend_names(arguments["backend"])}
    settings["init_method"] = arguments["init_method"] or "env://"
    settings["pg_options"] = type(arguments["pg_options"])
    for name in ("rank", "world_size"):
        if settings[name] == -1:
            settings[name] = int(os.environ.get(name.upper(), -1))
    settings["device_id"] = getattr(arguments.get("device_id"), "index", arguments.get("device_id"))
    return settings
