"""A rank's part in recovery. `look` and `free` run on the side thread, the rest on the main one."""

from __future__ import annotations

import gc
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ...protocol.errors import SpmdError
from ...protocol.ranks import Ranks
from ..interrupts import InterruptGate, Released
from ..tracebacks import chain_of
from . import activity, backends, healing, sockets
from .absent import NoRecovery
from .groups import Groups
from .inspection import inspect_models
from .isolation import OnlyAmong
from .models import Ddp, find_models
from .reports import HealPlan, Inspection, Ledger, Sighting
from .steps import StepCounter


class RankRecovery(NoRecovery):
    def __init__(self, gate: InterruptGate) -> None:
        self._gate = gate
        self._groups = Groups(gate, healing.hand_over)
        self._accounts = self._groups.accounts
        self._steps = StepCounter(gate)
        self._closing = threading.RLock()
        self._closed: set[tuple[str, str]] = set()
        self._damaged = self._mid_step = False
        self._task = self._healed_in = 0
        self._retired: set[str] = set()  # gloo backends, as torch's Flight Recorder names them
        self._groups.install()
        self._steps.install()
        Ddp.install()

    @property
    def broken(self) -> str:
        return self._groups.broken if dist.is_initialized() else ""

    def begin_task(self, task: int) -> None:
        self._task = task
        self._groups.begin_task(task)

    def begin_cell(self) -> None:
        self._steps.reset()

    def end_task(self) -> Ledger:
        self._accounts.close_destroyed()
        return self._ledger()

    def was_released(self, error: BaseException) -> bool:
        cut = dist.DistNetworkError if self._accounts.freed.done() else ()
        return any(
            isinstance(each, (Released, cut)) or backends.lost_connection(each)
            for each in chain_of(error)
        )

    def note_failure(self, error: BaseException) -> None:
        if self._is_tracked:
            timed_out = any(map(backends.timed_out, chain_of(error)))
            self._damaged |= timed_out or self.was_released(error)
            self._mid_step = self._damaged or any(m.is_mid_step() for m in find_models())

    def only_among(self, ranks: Ranks) -> AbstractContextManager[Any]:
        return OnlyAmong(ranks) if self._is_tracked else nullcontext()

    @property
    def _is_tracked(self) -> bool:
        return bool(self._accounts.epoch) and not self._groups.broken and dist.is_initialized()

    def _ledger(self) -> Ledger:
        tracked = self._is_tracked
        accounts = list(self._accounts) if tracked else []
        tallies = tuple(account.tally() for account in accounts)
        uses_gloo = any(account.name == "gloo" for account in accounts)
        in_barrier = any(account.held_at is not None for account in accounts)
        return Ledger(
            tallies + tuple(self._accounts.destroyed if self._accounts.epoch else ()),
            self._groups.joining,
            c10d._world.group_count if tracked else 0,
            in_barrier or (uses_gloo and self._gloo_may_be_pending()),
            self._damaged,
            self._mid_step,
            self._steps.begun,
            self._steps.ended,
        )

    def _gloo_may_be_pending(self) -> bool:
        recorded = backends.gloo_pending()
        return not recorded or any(recorded[each] for each in recorded.keys() - self._retired)

    def look(self, seen: Sighting, busy: bool, in_detail: bool) -> Sighting:
        accounts = list(self._accounts)
        threads = activity.communicating_threads()
        if busy and not self._groups.joining:
            threads.append(threading.main_thread())
        spins = any(account.kind.fails_silently for account in accounts)
        marks = tuple(activity.progress(thread, spins) for thread in threads)
        names = {account.name for account in accounts} if in_detail else set()
        keys, since = self._accounts.keys_by_name() if names else {}, self._groups.epoch_began
        return replace(
            seen,
            ledger=self._ledger(),
            progress=None if None in marks else hash(marks),
            traffic=sockets.traffic(list(self._groups.gloo_sockets)),
            unfinished=tuple(c for name in names for c in backends.unfinished(name, keys, since)),
        )

    def free(self, latest_task: int) -> None:
        with self._closing:
            if latest_task < self._healed_in:
                return
            groups = self._groups
            if not self._accounts.freed.done():
                self._accounts.freed.set_result(None)
            fresh = [each for each in self._accounts if (each.key, each.name) not in self._closed]
            self._closed |= {(account.key, account.name) for account in fresh}
            self._damaged |= bool(fresh) and self._is_tracked
            if any(account.kind.fails_silently for account in fresh):
                self._gate.release()
                sockets.cut(list(groups.store_sockets))  # where NCCL waits to connect
            for name in {account.name for account in fresh}:
                backends.kind(name).free([each.backend for each in fresh if each.name == name])
            # These also reach groups that were destroyed, or that torch hides.
            sockets.cut([*groups.gloo_sockets, *groups.sockets_being_opened()])

    def heal(self, rank: int, plan: HealPlan, namespace: dict[str, Any]) -> Inspection:
        rebuilds = plan.rebuild and not plan.hopeless and not self.broken
        untracked = rebuilds and dist.is_initialized() and not self._is_tracked
        if rebuilds or plan.hopeless:
            self.free(self._task)
            self._retired = set(backends.gloo_pending())
        with self._closing:
            self._damaged = self._mid_step = False
            self._closed, self._healed_in = set(), self._task
            self._groups.rearm()
        if plan.hopeless:
            self._groups.broken = plan.hopeless
        gc.collect()  # so that models that are out of use are left alone
        try:
            retired = healing.rebuild(self._groups, plan) if rebuilds else []
            models = find_models()
            mid_step = self._steps.has_run_forward or any(m.is_mid_step() for m in models)
            for model in () if self.broken else models:
                model.reset() if plan.reset else model.align()
        except AttributeError as error:
            version = f"torch {torch.__version__}"
            raise SpmdError(f"{version} lacks what healing needs ({error})") from error
        retired.clear()
        return replace(inspect_models(rank, models, namespace, mid_step), lost_own_group=untracked)
