"""Pausing, interrupting or keeping a running loop between the same two steps on all its ranks."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from ....output.wording import duration
from ....protocol import events, messages
from ....protocol.errors import Code, SpmdError
from ....protocol.ranks import Ranks, name_ranks
from ...common.async_tools import wait_at_most
from ...messages.loops import STEP_PATIENCE_S, AtStep, HoldAtStep, StepAction
from .. import refusals
from ..core import Core
from ..prompt_owners import PromptOwners
from ..rank_set import RankSet
from ..recovery.coordinator import Recovery
from ..recovery.diagnosis import Seen
from ..requests import Caller
from ..tasks import TaskRecord

_TICK_S = 0.5
_HOLD_PATIENCE_S = 8  # less than the ranks that have answered wait for their order
_LEASE_S = 15  # a loop goes on if its notebook has been silent for this long
_GATHER_S = 30  # and if some ranks have been waiting this long for the others to pause


@dataclass
class _Pause:
    rank_set: RankSet
    hosts: list[TaskRecord]
    ranks: Ranks
    renewed_at: float = field(default_factory=time.monotonic)
    is_wanted: bool = True
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Loops:
    """Owns the one pause, from the notebook's request to its end. On the hub's loop."""

    def __init__(self, core: Core, recovery: Recovery, owners: PromptOwners) -> None:
        self._core, self._recovery, self._owners = core, recovery, owners
        self._pause: _Pause | None = None
        self._changed = asyncio.Event()
        self._holding = asyncio.Lock()  # until the order, as any order lets held ranks go on
        core.listeners.append(lambda *_: self._changed.set())

    async def pause(self, request: messages.PauseLoop, caller: Caller) -> None:
        if earlier := self._pause:
            refusals.check_no_visit(earlier.rank_set, earlier.ranks)
            self.resume()
            await earlier.ended.wait()
        self._core.state.check_nothing_unseen()
        rank_set = self._core.state.current
        refusals.check_not_recovering(rank_set)
        hosts = [task for task in rank_set.running_tasks() if task.busy & request.ranks]
        if not hosts:
            caller.reply(messages.LoopPaused(frozenset()))
            return
        ranks = frozenset[int]().union(*(host.busy for host in hosts))
        self._pause = pause = _Pause(rank_set, hosts, ranks)
        try:
            self._check(pause)
            await self._gather(pause, request)
            step = max(rank_set.between_steps[rank] for rank in ranks)
            caller.reply(messages.LoopPaused(ranks, step, tuple(host.number for host in hosts)))
            await self._keep(pause)
        finally:
            self._end(pause)

    def renew(self, *_: object) -> None:
        if self._pause:
            self._pause.renewed_at = time.monotonic()

    def resume(self, *_: object) -> None:
        if self._pause:
            self._pause.is_wanted = False
            self._changed.set()

    async def _gather(self, pause: _Pause, request: messages.PauseLoop) -> None:
        rank_set, first_at, needs_steps = pause.rank_set, None, request.needs_steps
        action = StepAction.PAUSE_BEFORE if request.with_gradients else StepAction.PAUSE
        async with self._holding:
            seen = await self._hold(rank_set, pause.ranks, insists=not needs_steps)
            if needs_steps and not (seen and all(result.can_step for result in seen.values())):
                refusals.check_free(rank_set, pause.ranks)
            if silent := pause.ranks - seen.keys():
                self._check(pause)
                raise SpmdError(f"Nothing was run: {name_ranks(silent)} did not answer. Try again.")
            for host in pause.hosts:
                self._order(rank_set, host, action, _next_step(seen, host))
        while late := pause.ranks - rank_set.between_steps.keys():
            self._check(pause)
            first_at = first_at or (time.monotonic() if late != pause.ranks else None)
            if first_at and time.monotonic() - first_at > _GATHER_S:
                raise SpmdError(
                    f"Nothing was run: {name_ranks(late)} came to no step's end within "
                    f"{duration(_GATHER_S)} of the others, which run on. Choose one loop's ranks=."
                )
            await self._wait()
        self._check(pause)

    async def _keep(self, pause: _Pause) -> None:
        while pause.rank_set.visits or (self._is_wanted(pause) and self._is_whole(pause)):
            await self._wait()

    async def _wait(self) -> None:
        self._changed.clear()
        await wait_at_most(_TICK_S, self._changed, self._changed.is_set)

    def _is_wanted(self, pause: _Pause) -> bool:
        return pause.is_wanted and time.monotonic() - pause.renewed_at < _LEASE_S

    def _is_whole(self, pause: _Pause) -> bool:
        is_ending = any(host.interrupted for host in pause.hosts)
        return not is_ending and pause.ranks == set().union(*(host.busy for host in pause.hosts))

    def _check(self, pause: _Pause) -> None:
        for host in pause.hosts:
            refusals.check_can_pause(pause.rank_set, host)
        if not self._is_whole(pause):
            cells = " or ".join(host.title for host in pause.hosts)
            raise SpmdError(
                f"Nothing was run: {cells} ended before its next step. Run this again.",
                code=Code.LOOP_ENDED,
            )
        if not self._is_wanted(pause):
            raise SpmdError("Nothing was run, and the loop runs on: the notebook was silent.")

    def _end(self, pause: _Pause) -> None:
        paused = frozenset(pause.rank_set.between_steps)
        for host in pause.hosts:
            if not host.interrupted:
                self._order(pause.rank_set, host, StepAction.GO_ON)
            elif host.busy <= paused:
                self._order(pause.rank_set, host, StepAction.STOP)
            elif not host.interrupts:
                self._core.spawn(self._stop_after_step(pause.rank_set, host))
            else:
                self._order(pause.rank_set, host, StepAction.GO_ON)
            self._core.emit(events.Resumed(task=host.number), pause.rank_set)
        self._pause = None
        pause.ended.set()

    async def book_snapshot(self, rank_set: RankSet, task: TaskRecord, ranks: Ranks) -> bool:
        """For the end of the next step. Returns whether that can be expected soon."""
        async with self._holding:
            seen = await self._hold(rank_set, ranks)
            step = _next_step(seen, task) if seen.keys() == ranks else 0
            self._order(rank_set, task, StepAction.KEEP, step)
        return bool(step) and any(each.steps for each in seen.values())

    async def _hold(self, rank_set: RankSet, ranks: Ranks, insists: bool = False) -> Seen:
        """The answers of those that gave one. In a loop, one that holds the GIL is asked again."""
        tasks = tuple(task.number for task in rank_set.running_tasks() if task.busy & ranks)
        coordinator, deadline = self._recovery.of(rank_set), time.monotonic() + _HOLD_PATIENCE_S
        while True:
            seen = await coordinator.ask(HoldAtStep(ranks=ranks, tasks=tasks))
            seen = {rank: result for rank, result in seen.items() if result.steps is not None}
            # All may be silent at once, as when they collect garbage in the same step.
            says_so = any(each.is_stepping for each in seen.values())
            is_in_loop = says_so if seen else coordinator.has_seen_steps(ranks)
            is_over = seen.keys() >= ranks & rank_set.alive or time.monotonic() > deadline
            if is_over or not (insists or is_in_loop):
                return seen
            await asyncio.sleep(_TICK_S / 2)  # An agent does not wait twice for a silent rank.

    def _order(self, ranks: RankSet, task: TaskRecord, action: StepAction, step: int = 0) -> None:
        self._core.agents.send(ranks, AtStep(task.ranks, task.number, action, step), task.ranks)

    def interrupt(self, request: messages.Interrupt, _: Caller) -> None:
        """A first one waits for the end of a step, if the ranks turn out to be taking any."""
        rank_set = self._core.state.current
        tasks = [*rank_set.visits.values(), *rank_set.running_tasks(), rank_set.recovering]
        for task in filter(None, tasks):
            if request.task not in (None, task.number):
                continue
            is_held_up = task.troubled or rank_set.is_at_a_prompt(task)
            if task.is_visit or task.interrupted or is_held_up or not (task.is_cell and task.busy):
                self._interrupt_now(rank_set, task)
                continue
            self._core.emit(events.InterruptSent(is_put_off=True, task=task.number), rank_set)
            self._core.spawn(self._stop_in_time(rank_set, task))
            if not (self._pause and task in self._pause.hosts):  # whose end stops it
                self._core.spawn(self._stop_after_step(rank_set, task))

    async def _stop_after_step(self, rank_set: RankSet, task: TaskRecord) -> None:
        async with self._holding:
            seen = await self._hold(rank_set, ranks := frozenset(task.busy))
        can_step = seen.keys() == ranks and all(each.can_step for each in seen.values())
        if can_step and any(each.is_stepping for each in seen.values()):
            self._order(rank_set, task, StepAction.STOP, _next_step(seen, task))
            if not task.interrupts:
                self._core.emit(events.StoppingAtStep(task=task.number), rank_set)
            return
        if task.busy and not task.interrupts:
            self._interrupt_now(rank_set, task, was_put_off=True)
        self._order(rank_set, task, StepAction.GO_ON)

    async def _stop_in_time(self, rank_set: RankSet, task: TaskRecord) -> None:
        def is_moot() -> bool:
            return not task.busy or bool(task.interrupts)

        await wait_at_most(STEP_PATIENCE_S, task.grown, is_moot)
        if not is_moot():
            self._interrupt_now(rank_set, task, was_put_off=True)

    def _interrupt_now(
        self, rank_set: RankSet, task: TaskRecord, was_put_off: bool = False
    ) -> None:
        self._core.agents.send(rank_set, messages.Interrupt(task.number))
        self._core.emit(events.InterruptSent(False, was_put_off, task=task.number), rank_set)
        self._owners.end_prompts(task)
        self._recovery.of(rank_set).nudge()


def _next_step(seen: Seen, task: TaskRecord) -> int:
    return 1 + max((seen[rank].steps or 0 for rank in task.ranks & seen.keys()), default=0)
