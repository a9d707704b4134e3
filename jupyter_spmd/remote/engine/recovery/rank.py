"""A rank's part in recovery. Only `probe`, `arm` and `unblock` run on the side thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ....protocol.errors import SpmdError
from ....protocol.ranks import Ranks
from ...common.processes import return_free_memory
from ...messages.recovery import Arm, HealPlan, History, Inspection, ProbeResult, RankCounters
from ..distributed import backends, flight_recorder, sockets, unfinished_ops
from ..distributed.block_collectives import OnlyAmong
from ..distributed.gpu_waits import Gpu
from ..distributed.group_hooks import Groups
from ..distributed.unfinished_ops import Backlog
from ..patches import Torch
from ..runtime.interrupts import InterruptGate, Released
from ..runtime.moments import Moments
from ..runtime.tracebacks import chain_of
from . import instances, rebuild_groups, thread_activity
from .interface import NoRecovery, guarded
from .model_checks import inspect_models
from .optimizer_steps import Steps
from .reset_models import KINDS, Ddp, find_models

_QUICK_DRAIN_S = 0.05  # for an idle GPU to show as such, without holding back a traceback


class RankRecovery(NoRecovery):
    """Keeps the rank's counters, and carries out the hub's orders to unblock and to heal."""

    def __init__(self, gate: InterruptGate, gpu: int | None, moments: Moments) -> None:
        models = (kind.constructor for kind in KINDS)
        for constructor in (*models, Torch.NEW_OPTIMIZER, Torch.NEW_SCHEDULER):
            instances.watch(constructor)
        instances.watch_no_sync()
        self._gate, self._gpu = gate, Gpu(gpu)
        self._groups = Groups(gate, self._gpu, rebuild_groups.hand_over)
        self._connections = self._groups.connections
        self._trackers, self._gaps = self._groups.trackers, self._groups.gaps
        self._steps = Steps(gate, self._trackers, self._gpu, self._gaps, moments)
        self._closing = threading.RLock()
        self._damaged = self._mid_step = self._stepped_after_abort = False
        self._task = self._healed_in = 0
        self._is_closing_batch = False
        self._is_affected = False  # the running task has queued something that is being aborted
        self._armed_at: object = None  # the counts of queued operations, until the healing
        self._counted: object = ()  # the same, when the histories were last read
        self._histories: tuple[History, ...] = ()
        gate.is_bad_moment = lambda: self._steps.is_stepping or self._trackers.in_batch
        self._gpu.depends_on_aborted_work = self._depends_on_aborted_work
        self._gpu.may_be_stuck = lambda: bool(self._trackers.queued_counts())
        for part in (self._groups, self._steps, self._gpu, Ddp):
            part.install()

    @property
    def broken(self) -> str:
        return self._groups.broken if dist.is_initialized() else ""

    @property
    def is_unblocked(self) -> bool:
        return self._trackers.unblocked.done() and self._is_tracked

    @property
    def optimizers(self) -> list[Any]:
        return instances.made_by(Torch.NEW_OPTIMIZER)

    @guarded
    def operation_counts(self) -> tuple[dict[str, int], bool]:
        counts, own = {}, self._groups.rank
        for each in (trackers := list(self._trackers) if self._is_tracked else []):
            counts[each.channel] = each.collectives
            counts |= {f"{each.channel}/{own}>{to}": n for to, n in list(each.sent.items())}
            counts |= {f"{each.channel}/{by}>{own}": n for by, n in list(each.received.items())}
        return counts, any(each.kind.is_queued for each in trackers)

    @guarded
    def begin_task(self, task: int) -> None:
        self._task, self._is_affected = task, False
        if self._armed_at is not None:
            self._armed_at = self._trackers.queued_counts()
        self._groups.begin_task(task)

    @guarded
    def begin_cell(self) -> None:
        self._steps.reset()

    def wait_for_gpu(self) -> None:
        if torch.cuda.is_initialized():
            with self._gate.reopened():
                self._gpu.drain(patience=None)

    def wait_for_stream(self) -> None:
        self._gpu.wait_for_stream()

    @guarded
    def end_task(self, has_waited: bool) -> RankCounters:
        if self._trackers.in_batch or not has_waited:
            self._is_closing_batch = True  # which may wait for peers, like the GPU at a cell's end
            self._trackers.close_batch()
            self._is_closing_batch = False
            with contextlib.suppress(Released, RuntimeError):  # the counters report either
                self._gpu.drain(_QUICK_DRAIN_S)
        self._trackers.close_destroyed()
        self._gaps.check_torch()
        if (counts := self._trackers.queued_counts()) != self._counted:
            whole = self._backlog().histories if counts else ()
            self._counted, self._histories = counts, tuple(map(flight_recorder.in_brief, whole))
        for tracker in self._trackers if self._gpu.is_usable else ():
            tracker.forget_finished()
        return replace(self._counters(), histories=self._histories)

    def was_released(self, error: BaseException) -> bool:
        # What NCCL raises as it is aborted depends on where it was.
        cut = (
            (dist.DistNetworkError, dist.DistBackendError)
            if self._trackers.unblocked.done()
            else ()
        )
        return any(
            isinstance(each, (Released, cut)) or backends.lost_connection(each)
            for each in chain_of(error)
        )

    @guarded
    def note_failure(self, error: BaseException) -> None:
        if self._is_tracked:
            timed_out = any(map(backends.timed_out, chain_of(error)))
            self._damaged |= timed_out or self.was_released(error)
            if not self._damaged and isinstance(error, dist.DistNetworkError):
                self._damaged = True  # the groups may hold a connection to a store that has ended
            self._mid_step = self._damaged or any(m.is_mid_step() for m in find_models())

    @guarded
    def forget_failure(self) -> None:
        instances.collect_unused()

    @guarded
    def only_among(self, ranks: Ranks) -> AbstractContextManager[Any]:
        return OnlyAmong(ranks) if self._is_tracked else nullcontext()

    @contextlib.contextmanager
    def visiting(self, ranks: Ranks | None) -> Iterator[None]:
        among = ranks or frozenset({self._groups.rank})
        with contextlib.ExitStack() as stack:
            if self._is_tracked and len(among) < self._groups.world_size:
                stack.enter_context(OnlyAmong(among, in_debugger=False).in_this_thread())
            if not ranks and torch.cuda.is_initialized():
                stack.enter_context(torch.cuda.device(self._gpu.for_connecting()))
            yield
        if ranks and self._trackers.queued_counts():
            self._gpu.drain(patience=None)  # so that collectives that differ are found in it

    @property
    def _is_tracked(self) -> bool:
        return bool(self._trackers.epoch) and not self._groups.broken and dist.is_initialized()

    def _counters(self) -> RankCounters:
        # Without CUDA, a rank will finish nothing that it has started, just like a dead one.
        tracked = self._is_tracked and not self._gpu.error
        trackers = list(self._trackers) if tracked else []
        pending = {kind: kind.may_be_pending() for kind in {tracker.kind for tracker in trackers}}
        per_group = tuple(each.counts(may_be_pending=pending[each.kind]) for each in trackers)
        return RankCounters(
            per_group + tuple(self._trackers.destroyed if self._trackers.epoch else ()),
            self._connections.joining,
            c10d._world.group_count if tracked else 0,
            self._damaged,
            self._mid_step,
            self._steps.begun,
            self._steps.ended,
            self._stepped_after_abort,
            lost_untracked_work=self._is_affected and not self._trackers.epoch,
            gpu_busy=self._gpu.is_busy,
            gpu_error=self._gpu.error,
            aborting=self._connections.is_aborting,
            unhealable=self._gaps.unhealable,
        )

    def _backlog(self) -> Backlog:
        live = [tracker for tracker in self._trackers if not tracker.is_closed]
        if self._gpu.error:
            return Backlog()
        began, rebuilt = self._groups.epoch_began, self._trackers.rebuilt_at
        return unfinished_ops.read(live, began, rebuilt, self._steps.ended_at_ns)

    @guarded
    def probe(self, seen: ProbeResult, busy: bool, in_detail: bool) -> ProbeResult:
        threads = thread_activity.communicating_threads()
        if busy and not (self._connections.joining or self._connections.is_meeting):
            threads.append(threading.main_thread())
        slowest = max((tracker.kind.settle_time for tracker in self._trackers), default=0.0)
        guessed = [thread for thread in threads if slowest and not self._gpu.is_awaited_by(thread)]
        marks = tuple(thread_activity.progress(thread, thread in guessed) for thread in threads)
        found = self._backlog() if in_detail else Backlog()
        return replace(
            seen,
            counters=replace(self._counters(), histories=found.histories),
            progress=None if None in marks else hash(marks),
            traffic=sockets.traffic(list(self._connections.gloo_sockets)),
            settle_time=slowest if guessed else 0.0,
            is_draining=self._gpu.is_draining or self._is_closing_batch,
            next_up=found.next_up,
            unfinished=found.unfinished,
        )

    def _depends_on_aborted_work(self) -> bool:
        if (armed_at := self._armed_at) is None:
            return False
        return self._is_affected or armed_at != self._trackers.queued_counts()

    @guarded
    def arm(self, order: Arm) -> None:
        """Stop the user's code before an abort lets it run on with garbage."""
        with self._closing:
            is_done = order.latest_task < self._healed_in or self._armed_at is not None
            if is_done or not self._is_within(order.scope):
                return
            counts, queued_at = self._trackers.queued_counts(), self._backlog().queued_at
            is_named = self._groups.rank in order.affected
            if (
                is_named and not queued_at
            ):  # the operation's time is unknown, so assume the earliest
                queued_at = (1,)
            self._stepped_after_abort |= self._steps.depends_on(queued_at)
            if is_affected := bool(queued_at or self._gaps.unhealable):
                self._gate.release()
            self._is_affected, self._armed_at = is_affected, counts
            self._gpu.wake()

    def _is_within(self, scope: Ranks | None) -> bool:
        return scope is None or self._groups.rank in scope

    @guarded
    def unblock(self, latest_task: int, scope: Ranks | None = None) -> None:
        with self._closing:
            if latest_task < self._healed_in or not self._is_within(scope):
                return
            if self._armed_at is None and self._trackers.queued_counts():
                self.arm(Arm(latest_task=latest_task))  # the hub's own has not got through
            elif self._depends_on_aborted_work() and not self._is_affected:
                self._is_affected = True
                self._gate.release()
            self._damaged |= self._connections.abort(scope) and self._is_tracked

    def drop_groups(self, even_if_whole: bool) -> None:
        if even_if_whole or self.broken:
            self._close_and_reset(HealPlan(), closes=True)
            self._connections.wait_for_aborts()
            rebuild_groups.forget(self._groups)

    def _close_and_reset(self, plan: HealPlan, closes: bool) -> None:
        if closes:
            self.unblock(self._task, plan.scope)
            for kind in () if plan.scope else {tracker.kind for tracker in self._trackers}:
                kind.retire()
        with self._closing:
            self._damaged = self._mid_step = self._stepped_after_abort = self._is_affected = False
            self._armed_at, self._healed_in = None, self._task
            self._connections.rearm()

    def heal(self, rank: int, plan: HealPlan, namespace: dict[str, Any]) -> Inspection:
        rebuilds = plan.rebuild and not plan.hopeless and not self.broken
        untracked = rebuilds and dist.is_initialized() and not self._is_tracked
        self._close_and_reset(plan, closes=rebuilds or bool(plan.hopeless))
        if plan.hopeless:
            self._groups.broken = plan.hopeless
        if not self._gpu.is_usable:  # any look at a tensor would fail, or wait for good
            self._gpu.give_up()
            return Inspection(rank)
        instances.collect_unused()  # so that those are left alone
        with _naming_what_torch_lacks():
            rebuild = rebuild_groups.rebuild_some if plan.scope else rebuild_groups.rebuild
            retired = rebuild(self._groups, plan) if rebuilds else []
            models = [model for model in find_models() if model.lies_within(plan.scope)]
            mid_step = any(model.is_mid_step() for model in models)
            for model in () if self.broken else models:
                model.reset() if plan.reset else model.align()
            for identity in plan.sync_buffers:
                Ddp.sync_buffers(identity)
        retired.clear()
        return_free_memory()
        found = inspect_models(rank, models, namespace, self._steps, mid_step)
        return replace(found, lost_own_group=untracked)


@contextlib.contextmanager
def _naming_what_torch_lacks() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise SpmdError(f"torch {torch.__version__} lacks what healing needs ({error})") from error
