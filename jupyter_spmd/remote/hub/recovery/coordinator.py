"""The hub's part in recovery: it probes the ranks, and carries out what the detector decides.

    WATCHING ──▶ UNBLOCKED ──▶ DRAINING ──▶ HEALING ──▶ WATCHING
        └──▶ SETTLING ──▶ (UNBLOCKED, or HEALING with the groups as they are)

Everything runs on the hub's loop. Each decision and change of phase is a line in the job's log.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ....output.wording import duration
from ....protocol import events
from ....protocol.events import RankState, TaskKind
from ....protocol.messages import Run
from ....protocol.ranks import Ranks, format_ranks
from ...common.async_tools import Spawn, wait_at_most
from ...messages.recovery import Arm, CloseConnections, HealPlan, Inspection, Probe, RankCounters
from ...messages.recovery_grouped import GroupedResults, Reports
from ..agents import Agents
from ..state import HubState
from ..tasks import TaskRecord
from . import advice, detector, diagnosis, outcome
from .detector import AtRest, Decision, Hold, LookCloser, Situation, Unblock
from .diagnosis import Seen, counters_of
from .idle_times import IdleTimes

_TICK_S = 0.1
_GAP_PER_NODE_S = 0.008
_GAP_IN_TROUBLE_S = 0.5
_GAP_S = 2.0
_QUIET_S = 15.0
_ABORT_PATIENCE_S = 30
_HEAL_TIMEOUT_S = 180

_log = logging.getLogger(__name__)


class Phase(enum.Enum):
    WATCHING = "watching"  # the groups are whole, as far as is known
    SETTLING = "settling"  # a task has ended, and what it left behind may still finish
    UNBLOCKED = "unblocked"  # the connections are closed, and the ranks are leaving their tasks
    DRAINING = "draining"  # they have left, but aborts have yet to return and GPUs to empty
    HEALING = "healing"


@dataclass
class _Watch:
    """What is known of one set of ranks. A restart or a script has a new one."""

    phase: Phase = Phase.WATCHING
    all_counters: dict[int, RankCounters] = field(default_factory=dict)
    is_checked: bool = True  # no counters have changed since they were last found in step
    uses_gpus: bool = False
    idle_times: IdleTimes = field(default_factory=IdleTimes)
    inspections: dict[int, Inspection] = field(default_factory=dict)
    unblocking: Unblock = field(default_factory=lambda: Unblock("", {}))  # since the last healing
    last_logged: str = ""


class Coordinator:
    """Frees ranks that are stuck, and has their groups healed. It owns the phase of recovery."""

    def __init__(
        self,
        world: HubState,
        agents: Agents,
        emit: Callable[[events.Event], None],
        start_task: Callable[[Run], TaskRecord],
        spawn: Spawn,
    ) -> None:
        self._world, self._agents, self._spawn = world, agents, spawn
        self._emit, self._start_task = emit, start_task
        self._changed = asyncio.Event()
        self._changed_at = self._probe_at = self._paused_at = 0.0
        self._watch = self._aside = _Watch()

    def forget(self) -> None:
        """The ranks have been restarted."""
        self._watch = _Watch()

    def set_aside(self) -> None:
        """Save the state of the notebook's ranks while a script runs, whose are never healed."""
        self._aside, self._watch = self._watch, _Watch()

    def take_back(self) -> None:
        self._watch = self._aside

    def receive(self, reports: Reports) -> None:
        watch = self._watch
        for shared in reports.all_counters:
            watch.all_counters |= dict.fromkeys(shared.ranks, shared.counters)
            watch.is_checked = False
            watch.uses_gpus |= shared.counters.has_queues
        for found in reports.inspections:
            watch.inspections |= dict.fromkeys(found.ranks, found.inspection)

    def nudge(self) -> None:
        """A task has started, was interrupted, or has prompted or ended on some rank."""
        self._changed_at = self._probe_at = time.monotonic()
        self._changed.set()

    def note_resumed(self) -> None:
        """A rank has left the debugger, so those that waited for it may not any more."""
        self.nudge()
        self._show_waiting(frozenset())

    async def waiters(self) -> Ranks:
        """The ranks that have started an operation which a peer has not matched yet."""
        return frozenset(diagnosis.waits(counters_of(await self.look())))

    async def look(self, in_detail: bool = False) -> Seen:
        return await self._ask(Probe(in_detail))

    async def _ask(self, probe: Probe) -> Seen:
        watch, replies = self._watch, await self._agents.ask(probe, GroupedResults)
        groups = [group for reply in replies for group in reply.groups]
        watch.uses_gpus |= any(g.shared.counters and g.shared.counters.has_queues for g in groups)
        return {result.rank: result for group in groups for result in group.results()}

    def describe(self, seen: Seen, ranks: Ranks) -> str:
        return outcome.describe_stacks(seen, ranks, self._watch.uses_gpus)

    async def watch(self) -> None:
        while True:
            while not self._world.busy:
                self._changed.clear()
                await self._changed.wait()
            await asyncio.sleep(_TICK_S)
            if self._world.paused:
                self._paused_at = time.monotonic()
            if self._world.busy and not self._world.recovering:
                with _logging_errors():
                    if time.monotonic() >= self._probe_at and self._is_worth_a_look():
                        await self._examine()
                    await self._explain_silence()

    def _is_worth_a_look(self) -> bool:
        """Not if every task is going well and may be about to end, as a probe would slow it."""
        now = time.monotonic()
        return now - self._changed_at >= self._shortest_gap / 4 and any(
            now - task.began_at >= _TICK_S or task.troubled or task.interrupted
            for task in self._world.running_tasks()
        )

    @property
    def _shortest_gap(self) -> float:
        """Less than a tick on a few nodes. On hundreds, probes must not crowd out all else."""
        return _GAP_PER_NODE_S * len(self._agents.nodes)

    async def _examine(self) -> None:
        if not (decided := await self._decide(detector.decide)):
            return
        (decision, situation), now = decided, time.monotonic()
        longest = _GAP_IN_TROUBLE_S if situation.gone else _GAP_S
        self._probe_at = now + max(self._shortest_gap, min(longest, (now - self._changed_at) / 5))
        if isinstance(decision, Unblock):
            await self._unblock(decision, situation)
        elif isinstance(decision, Hold):
            self._show_waiting(decision.waiting)

    async def _decide(
        self, decide: Callable[[Situation], Decision]
    ) -> tuple[Decision, Situation] | None:
        """Probe the ranks, and ask the detector. None if their tasks changed meanwhile."""
        watch, changed_at = self._watch, self._changed_at
        watch.idle_times.note(seen := await self.look(), time.monotonic())
        if watch is not self._watch or changed_at != self._changed_at:
            return None
        if isinstance(decision := decide(situation := self._situation(seen)), LookCloser):
            seen = await self.look(in_detail=True)
            if watch is not self._watch or changed_at != self._changed_at:
                return None
            watch.idle_times.note_detail(seen, time.monotonic())
            decision = decide(situation := replace(self._situation(seen), in_detail=True))
        if isinstance(decision, Hold) and (decision.waiting or watch.phase is Phase.SETTLING):
            self._log_once(f"hold, as {decision.why}; waiting: [{format_ranks(decision.waiting)}]")
        return decision, situation

    def _situation(self, seen: Seen) -> Situation:
        world, idle_times, now = self._world, self._watch.idle_times, time.monotonic()
        tasks = [*world.running_tasks(), *filter(None, [world.recovering])]
        return Situation(
            seen,
            world.alive,
            frozenset(at for at, rank in enumerate(world.ranks) if rank.task is None),
            idle_times.durations(now),
            world.prompting,
            traffic_is_still=idle_times.traffic_is_still,
            unpaused_for=now - self._paused_at,
            compared_at=idle_times.compared_at,
            interrupts={
                rank: task.interrupts or int(task.stopped)
                for task in tasks
                if task.interrupts or task.stopped
                for rank in task.busy or task.ranks
            },
            is_unblocked=self._watch.phase is Phase.UNBLOCKED,
        )

    def _enter(self, phase: Phase, why: str) -> None:
        self._watch.phase = phase
        self._log_once(why)

    def _log_once(self, text: str) -> None:
        line = f"task {self._world.tasks.latest}, {self._watch.phase.value}: {text}"
        if line != self._watch.last_logged:
            self._watch.last_logged = line
            _log.info("%s", line)

    def _show_waiting(self, waiting: Ranks) -> None:
        if waiting != self._world.ranks_in(RankState.WAITING):
            for task in self._world.running_tasks():
                self._emit(events.Waiting(task=task.number, ranks=waiting & task.busy))

    async def _unblock(self, decision: Unblock, situation: Situation) -> None:
        world, watch = self._world, self._watch
        lines: dict[tuple[int, str], set[int]] = defaultdict(set)
        for rank, wait in decision.stuck.items():
            if task := world.recovering or world.ranks[rank].task:
                task.troubled = True
                text = diagnosis.explain(wait, situation.seen[rank], situation.gone)
                lines[task.number, text].add(rank)
        for (number, text), ranks in sorted(lines.items(), key=lambda line: min(line[1])):
            self._emit(events.Stuck(text, task=number, ranks=frozenset(ranks)))
        watch.is_checked = False
        if watch.phase is not Phase.UNBLOCKED:
            watch.unblocking = decision
        stuck, affected = format_ranks(decision.stuck), format_ranks(decision.affected)
        self._enter(Phase.UNBLOCKED, f"{decision.why}; stuck: [{stuck}], queued: [{affected}]")
        latest = world.tasks.latest
        if watch.uses_gpus:
            with _logging_errors():  # a rank that was not armed arms itself
                await self._ask(Arm(latest_task=latest, affected=decision.affected))
        if watch is self._watch:
            self._agents.broadcast(CloseConnections(latest))

    async def _explain_silence(self) -> None:
        for task in self._world.running_tasks():
            silence = time.monotonic() - max(task.heard_at, self._paused_at)
            if silence > max(_QUIET_S, 2 * task.silence_explained):
                task.silence_explained = silence
                stacks = self.describe(await self.look(in_detail=True), frozenset(task.busy))
                text = f"No output for {duration(silence)}. Nothing was stopped.\n{stacks}"
                if task.busy:
                    self._emit(events.Quiet(text, task=task.number))

    def end_of(self, task: TaskRecord) -> None:
        """Called before a task's last finish is journalled. May keep it open, to recover."""
        world, watch = self._world, self._watch
        if task.kind is TaskKind.HEAL or world.busy or world.recovering or world.aside:
            return
        if not watch.is_checked and watch.phase is Phase.WATCHING:
            all_counters = self._living_counters()
            is_busy = any(counters.gpu_busy for counters in all_counters.values())
            watch.is_checked = not is_busy and diagnosis.in_step(all_counters)
        failed = task.troubled and task.kind is TaskKind.CELL
        if not watch.is_checked or (
            failed and any(each.per_group or each.gpu_error for each in watch.all_counters.values())
        ):
            self._emit(events.Recovering(task=task.number))
            self._spawn(self._recover(task))

    def _living_counters(self) -> dict[int, RankCounters]:
        empty, known = RankCounters(), self._watch.all_counters
        return {rank: known.get(rank, empty) for rank in self._world.alive}

    async def _recover(self, task: TaskRecord) -> None:
        watch, notes = self._watch, [outcome.FAILED]
        with _logging_errors():
            notes = await self._heal(task) if await self._settle(task) else []
        if watch is self._watch:
            self._enter(Phase.WATCHING, " ".join(notes).partition("\n")[0] or "nothing to say")
        task.alarming |= not outcome.is_reassuring(notes)
        if task.recovering:  # unless the ranks were restarted meanwhile
            self._emit(events.Recovered(tuple(notes), task=task.number))

    async def _settle(self, task: TaskRecord) -> bool:
        """Unblock what the task has left unmatched. False if threads are still communicating."""
        watch = self._watch
        if watch.phase is Phase.UNBLOCKED or watch.is_checked:
            return True
        self._enter(Phase.SETTLING, "the ranks may be out of step")
        watch.idle_times.note(await self.look(), time.monotonic())
        while task.recovering:
            await asyncio.sleep(_TICK_S)
            if not (decided := await self._decide(detector.decide_after_task)):
                continue
            decision, situation = decided
            if isinstance(decision, AtRest | Unblock):
                watch.all_counters |= counters_of(situation.seen)
                if isinstance(decision, Unblock):
                    await self._unblock(decision, situation)
                return True
            # After a failure, the next cell must not meet the groups as they are.
            if watch.idle_times.is_at_work and not task.troubled:
                break
        return False

    async def _drain(self, task: TaskRecord) -> None:
        """Healing would wait behind an abort that has not returned, where nothing could end it."""
        watch, deadline = self._watch, time.monotonic() + _ABORT_PATIENCE_S
        self._enter(Phase.DRAINING, "waiting for the aborts and the GPUs")
        while task.recovering:
            watch.all_counters |= (all_counters := counters_of(await self.look()))
            is_over = time.monotonic() > deadline or any(
                x.unhealable for x in all_counters.values()
            )
            if is_over or not any(each.aborting or each.gpu_busy for each in all_counters.values()):
                return
            await asyncio.sleep(_TICK_S / 2)

    async def _heal(self, task: TaskRecord) -> list[str]:
        watch = self._watch
        if rebuild := watch.phase is Phase.UNBLOCKED:
            await self._drain(task)
        if not task.recovering:
            return []
        before = self._living_counters()
        plan = outcome.plan_healing(before, self._world.ranks_in(RankState.DEAD), rebuild)
        self._enter(Phase.HEALING, repr(plan))
        problem = await self._carry_out(plan, task)
        if not (problem or plan.hopeless) and watch.unblocking.affected:
            problem = await self._sync_buffers(task)
        if problem and not self._world.busy:
            await self._carry_out(HealPlan(hopeless=problem), task)
        unblocking, watch.unblocking, watch.is_checked = watch.unblocking, Unblock("", {}), True
        has_groups = any(counters.per_group for counters in watch.all_counters.values())
        ran = task.ranks if task.troubled else frozenset()
        plan = replace(plan, hopeless=problem or plan.hopeless)
        return outcome.notes(plan, before, has_groups, watch.inspections, unblocking, ran)

    async def _sync_buffers(self, task: TaskRecord) -> str:
        """It takes a collective, so only now is it known that every rank will take part."""
        found = self._watch.inspections
        if not (models := advice.buffers_to_sync(found)):
            return ""
        problem = await self._carry_out(HealPlan(sync_buffers=models), task)
        self._watch.inspections = found  # from before the models were reset
        return problem

    async def _carry_out(self, plan: HealPlan, task: TaskRecord) -> str:
        """Returns what went wrong, if anything."""
        self._watch.inspections = {}
        if not task.recovering or not self._world.alive:
            return ""
        healing = self._start_task(Run(self._world.alive, plan))
        await wait_at_most(
            _HEAL_TIMEOUT_S, self._changed, lambda: not healing.busy or healing.problem
        )
        if healing.busy:  # they may be waiting for the rank that failed
            self._agents.broadcast(CloseConnections(self._world.tasks.latest))
            await wait_at_most(_GAP_S, self._changed, lambda: not healing.busy)
        return healing.problem or outcome.got_stuck(frozenset(healing.busy))


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # noqa: BLE001 - it would end the hub, and with it the allocation
        _log.exception("recovery failed")
