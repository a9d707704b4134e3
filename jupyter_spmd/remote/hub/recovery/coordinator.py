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
from dataclasses import replace

from ....output.wording import duration
from ....protocol import events
from ....protocol.events import RankState, TaskKind
from ....protocol.messages import Run
from ....protocol.ranks import Ranks, format_ranks
from ...common.async_tools import wait_at_most
from ...messages.recovery import Arm, CloseConnections, HealPlan, Inspection, Probe, RankCounters
from ...messages.recovery_grouped import GroupedResults, Reports
from ..core import Core
from ..rank_set import RankSet
from ..tasks import TaskRecord
from . import advice, cells_apart, detector, diagnosis, outcome
from .detector import AtRest, Decision, Hold, ProbeInDetail, Situation, Unblock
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


class Recovery:
    """Owns a coordinator for each rank set, and hands each its events. On the hub's loop."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._coordinators: dict[RankSet, Coordinator] = {}
        core.listeners.append(lambda event, rank_set: self.of(rank_set).after(event))

    def of(self, rank_set: RankSet) -> Coordinator:
        if rank_set not in self._coordinators:
            live = self._core.state.rank_sets
            self._coordinators = {s: each for s, each in self._coordinators.items() if s in live}
            self._coordinators[rank_set] = Coordinator(self._core, rank_set)
        return self._coordinators[rank_set]

    def receive(self, reports: Reports, incarnation: int) -> None:
        """Pass reports to the notebook's coordinator. A script's ranks send none."""
        if (notebook := self._core.state.notebook).of_incarnation(reports.ranks, incarnation):
            self.of(notebook).receive(reports)


class Coordinator:
    """Unblocks the stuck ranks of one rank set, and has their groups healed.

    It owns the phase of their recovery, and the latest of what they have reported.
    """

    def __init__(self, core: Core, rank_set: RankSet) -> None:
        self._core, self._ranks = core, rank_set
        self._phase = Phase.WATCHING
        self._counters: dict[int, RankCounters] = {}
        self._inspections: dict[int, Inspection] = {}
        self._has_stepped: dict[int, bool] = {}
        self._is_checked = True  # no counters have changed since they were last found in step
        self._uses_gpus = self._is_watching = False
        self._idle_times = IdleTimes()
        self._unblocking = Unblock("", {})  # the first since the last healing
        self._scope: Ranks | None = None  # while one cell recovers and others run on
        self._explained: dict[tuple[int, float], float] = {}  # silences, by task and their start
        self._last_logged = ""
        self._changed = asyncio.Event()
        self._changed_at = self._probe_at = self._paused_at = 0.0

    def receive(self, reports: Reports) -> None:
        for shared in reports.all_counters:
            self._counters |= dict.fromkeys(shared.ranks, shared.counters)
            self._is_checked = False
            self._uses_gpus |= shared.counters.has_queues
        for found in reports.inspections:
            self._inspections |= dict.fromkeys(found.ranks, found.inspection)

    def after(self, event: events.Event) -> None:
        match event:
            case events.Started() | events.Finished() | events.Prompted() | events.Answered():
                self.nudge()
            case events.DebuggerClosed():  # those that waited for that rank may not any more
                self.nudge()
                self._show_waiting(frozenset())
            case events.Recovering():
                self._core.spawn(self._recover(self._core.state.tasks[event.task]))

    def nudge(self) -> None:
        """A task has started, was interrupted, or has prompted or ended on some rank."""
        self._changed_at = self._probe_at = time.monotonic()
        self._changed.set()
        if self._ranks.running and not self._is_watching:
            self._is_watching = True
            self._core.spawn(self._keep_watch())

    def _emit(self, event: events.Event) -> None:
        self._core.emit(event, self._ranks)

    async def waiters(self) -> Ranks:
        """The ranks that have started an operation which a peer has not matched yet."""
        return frozenset(diagnosis.waits(counters_of(await self.probe())))

    async def probe(self, in_detail: bool = False) -> Seen:
        return await self.ask(Probe(in_detail))

    async def ask(self, probe: Probe) -> Seen:
        replies = await self._core.agents.ask(self._ranks, probe, GroupedResults)
        groups = [group for reply in replies for group in reply.groups]
        self._uses_gpus |= any(g.shared.counters and g.shared.counters.has_queues for g in groups)
        for group in groups:
            if counters := group.shared.counters:
                has_stepped = bool(counters.steps_ended or group.shared.steps)
                self._has_stepped |= dict.fromkeys(group.ranks, has_stepped)
        return {result.rank: result for group in groups for result in group.results()}

    async def unfit_ranks(self) -> Ranks:
        """Of idle ones: the dead, and those whose GPU has failed or will not come to rest."""
        answers = counters_of(await self.probe())
        known = (self._counters | answers).items()
        unfit = (
            rank for rank, x in known if x.gpu_error or x.gpu_busy or x.aborting or x.unhealable
        )
        return frozenset(unfit).union(self._ranks.dead)

    def forget(self, ranks: Ranks) -> None:
        """They have new processes, which report only once they have something to tell."""
        self._counters = {rank: each for rank, each in self._counters.items() if rank not in ranks}

    def has_seen_steps(self, ranks: Ranks) -> bool:
        """Whether any of them had taken a step in its cell when it last answered."""
        return any(map(self._has_stepped.get, ranks))

    def describe(self, seen: Seen, ranks: Ranks) -> str:
        return outcome.describe_stacks(seen, ranks, self._uses_gpus)

    async def _keep_watch(self) -> None:
        while self._ranks.running:
            await asyncio.sleep(_TICK_S)
            if self._ranks.paused or self._ranks.between_steps:
                self._paused_at = time.monotonic()
            if self._ranks.running and not self._ranks.recovering:
                with _logging_errors():
                    if time.monotonic() >= self._probe_at and self._is_worth_a_probe():
                        await self._examine()
                    await self._explain_silence()
        self._is_watching, self._explained = False, {}

    def _is_worth_a_probe(self) -> bool:
        """Not if every task is going well and may be about to end, as a probe would slow it."""
        now = time.monotonic()
        return now - self._changed_at >= self._shortest_gap / 4 and any(
            now - task.began_at >= _TICK_S or task.troubled or task.interrupted
            for task in self._ranks.running_tasks()
        )

    @property
    def _shortest_gap(self) -> float:
        """Less than a tick on a few nodes. On hundreds, probes must not crowd out all else."""
        return _GAP_PER_NODE_S * self._ranks.nodes

    async def _examine(self) -> None:
        if not (decided := await self._decide(self._decide_while_running)):
            return
        (decision, situation), now = decided, time.monotonic()
        longest = _GAP_IN_TROUBLE_S if situation.gone else _GAP_S
        self._probe_at = now + max(self._shortest_gap, min(longest, (now - self._changed_at) / 5))
        if isinstance(decision, Unblock):
            await self._unblock(decision, situation)
        elif isinstance(decision, Hold):
            self._show_waiting(decision.waiting)

    def _decide_while_running(self, situation: Situation) -> Decision:
        tasks = self._ranks.running_tasks()
        if self._phase is Phase.UNBLOCKED:
            return cells_apart.decide(situation, filter(None, [self._scope]))
        return cells_apart.decide(situation, [t.ranks for t in tasks] if len(tasks) > 1 else ())

    async def _decide(
        self, decide: Callable[[Situation], Decision]
    ) -> tuple[Decision, Situation] | None:
        """Probe the ranks, and ask the detector. None if their tasks changed meanwhile."""
        changed_at = self._changed_at
        self._idle_times.note(seen := await self.probe(), time.monotonic())
        if changed_at != self._changed_at:
            return None
        if isinstance(decision := decide(situation := self._situation(seen)), ProbeInDetail):
            seen = await self.probe(in_detail=True)
            if changed_at != self._changed_at:
                return None
            self._idle_times.note_detail(seen, time.monotonic())
            decision = decide(situation := replace(self._situation(seen), in_detail=True))
        if isinstance(decision, Hold) and (decision.waiting or self._phase is Phase.SETTLING):
            self._log_once(f"hold, as {decision.why}; waiting: [{format_ranks(decision.waiting)}]")
        return decision, situation

    def _situation(self, seen: Seen) -> Situation:
        idle_times, now = self._idle_times, time.monotonic()
        tasks = [*self._ranks.running_tasks(), *filter(None, [self._ranks.recovering])]
        idle = frozenset(at for at, rank in enumerate(self._ranks.ranks) if rank.task is None)
        # A paused rank that has left a visit will not match what its peers have started there.
        left = (visit.ranks - visit.busy for visit in self._ranks.visits.values())
        is_calm = (t for t in tasks if t.is_background and not (t.troubled or t.interrupted))
        return Situation(
            seen,
            self._ranks.alive,
            idle.union(*(ranks & self._ranks.between_steps.keys() for ranks in left)),
            idle_times.durations(now),
            frozenset(self._ranks.prompting),
            sending=idle_times.sending,
            unpaused_for=now - self._paused_at,
            compared_at=idle_times.compared_at,
            interrupts={
                rank: task.interrupts or int(task.interrupted_by_hub)
                for task in tasks
                if task.interrupts or task.interrupted_by_hub
                for rank in task.busy or task.ranks
            },
            is_unblocked=self._phase is Phase.UNBLOCKED,
            in_background={rank: task.ranks for task in is_calm for rank in task.busy},
        )

    def _enter(self, phase: Phase, why: str) -> None:
        self._phase = phase
        self._log_once(why)

    def _log_once(self, text: str) -> None:
        line = f"task {self._core.state.tasks.latest}, {self._phase.value}: {text}"
        if line != self._last_logged:
            self._last_logged = line
            _log.info("%s", line)

    def _show_waiting(self, waiting: Ranks) -> None:
        if waiting != self._ranks.ranks_in(RankState.WAITING):
            for task in self._ranks.running_tasks():
                self._emit(events.Waiting(task=task.number, ranks=waiting & task.busy))

    async def _unblock(self, decision: Unblock, situation: Situation) -> None:
        lines: dict[tuple[int, str], set[int]] = defaultdict(set)
        for rank, wait in decision.stuck.items():
            if task := self._ranks.recovering or self._ranks.ranks[rank].task:
                text = diagnosis.explain(wait, situation.seen[rank], situation.gone)
                lines[task.number, text].add(rank)
        for (number, text), ranks in sorted(lines.items(), key=lambda line: min(line[1])):
            self._emit(events.Stuck(text, task=number, ranks=frozenset(ranks)))
        self._is_checked = False
        if self._phase is not Phase.UNBLOCKED:
            self._unblocking = decision
        self._scope = scope = decision.scope
        stuck, affected = format_ranks(decision.stuck), format_ranks(decision.affected)
        self._enter(Phase.UNBLOCKED, f"{decision.why}; stuck: [{stuck}], queued: [{affected}]")
        latest = self._core.state.tasks.latest
        if self._uses_gpus:
            with _logging_errors():  # a rank that was not armed arms itself
                await self.ask(Arm(latest_task=latest, affected=decision.affected, scope=scope))
        self._core.agents.send(self._ranks, CloseConnections(latest, scope))

    async def _explain_silence(self) -> None:
        for task in self._ranks.running_tasks():
            silence = time.monotonic() - max(task.heard_at, self._paused_at)
            if silence > max(_QUIET_S, 2 * self._explained.get((task.number, task.heard_at), 0)):
                self._explained[task.number, task.heard_at] = silence
                stacks = self.describe(await self.probe(in_detail=True), frozenset(task.busy))
                text = f"No output for {duration(silence)}. Nothing was stopped.\n{stacks}"
                if task.busy:
                    self._emit(events.Quiet(text, task=task.number))

    def is_needed(self, task: TaskRecord) -> bool:
        """Whether a task that has ended has to stay open for its ranks' recovery."""
        if self._scope or self._ranks.running:
            return self._is_needed_apart(task)
        if not self._is_checked and self._phase is Phase.WATCHING:
            all_counters = self._living_counters()
            is_busy = any(counters.gpu_busy for counters in all_counters.values())
            self._is_checked = not is_busy and diagnosis.in_step(all_counters)
        failed = task.troubled and task.kind is TaskKind.CELL
        in_groups = (each.per_group or each.gpu_error for each in self._counters.values())
        return not self._is_checked or (failed and any(in_groups))

    def _is_needed_apart(self, task: TaskRecord) -> bool:
        if self._phase is not Phase.WATCHING:
            return task.ranks == self._scope
        own = cells_apart.counters_within(self._living_counters(), task.ranks)
        has_groups = any(counters.per_group for counters in own.values())
        is_needed = task.is_cell and has_groups and (task.troubled or not diagnosis.in_step(own))
        self._scope = task.ranks if is_needed else None
        return is_needed

    def _living_counters(self) -> dict[int, RankCounters]:
        empty, known = RankCounters(), self._counters
        living = {rank: known.get(rank, empty) for rank in self._ranks.alive}
        return cells_apart.counters_within(living, self._scope) if self._scope else living

    async def _recover(self, task: TaskRecord) -> None:
        notes = [outcome.FAILED]
        with _logging_errors():
            notes = await self._heal(task) if await self._settle(task) else []
        if self._scope:
            self._scope, self._is_checked = None, False
        if task.recovering:  # unless the ranks were restarted meanwhile
            self._enter(Phase.WATCHING, " ".join(notes).partition("\n")[0] or "nothing to say")
            is_alarming = not outcome.is_reassuring(notes)
            self._emit(events.Recovered(tuple(notes), is_alarming, task=task.number))

    async def _settle(self, task: TaskRecord) -> bool:
        """Unblock what the task has left unmatched. False if threads are still communicating."""
        if self._phase is Phase.UNBLOCKED or (self._is_checked and not self._scope):
            return True
        self._enter(Phase.SETTLING, "the ranks may be out of step")
        self._idle_times.note(await self.probe(), time.monotonic())
        decide = cells_apart.after_task(self._scope) if self._scope else detector.decide_after_task
        while task.recovering:
            await asyncio.sleep(_TICK_S)
            if not (decided := await self._decide(decide)):
                continue
            decision, situation = decided
            if isinstance(decision, AtRest | Unblock):
                self._counters |= counters_of(situation.seen)
                if isinstance(decision, Unblock):
                    await self._unblock(decision, situation)
                return True
            # After a failure, the next cell must not meet the groups as they are.
            is_final = isinstance(decision, Hold) and decision.is_final
            if is_final or (self._idle_times.is_at_work and not (task.troubled or self._scope)):
                break
        return False

    async def _drain(self, task: TaskRecord) -> None:
        """Healing would wait behind an abort that has not returned, where nothing could end it."""
        deadline = time.monotonic() + _ABORT_PATIENCE_S
        self._enter(Phase.DRAINING, "waiting for the aborts and the GPUs")
        while task.recovering:
            self._counters |= (answers := counters_of(await self.probe()))
            all_counters = cells_apart.counters_within(answers, self._scope or self._ranks.alive)
            is_over = time.monotonic() > deadline or any(
                x.unhealable for x in all_counters.values()
            )
            if is_over or not any(each.aborting or each.gpu_busy for each in all_counters.values()):
                return
            await asyncio.sleep(_TICK_S / 2)

    async def _heal(self, task: TaskRecord) -> list[str]:
        if rebuild := self._phase is Phase.UNBLOCKED:
            await self._drain(task)
        if not task.recovering:
            return []
        before, dead = self._living_counters(), frozenset(() if self._scope else self._ranks.dead)
        plan = outcome.plan_healing(before, dead, rebuild)
        self._enter(Phase.HEALING, repr(plan))
        problem = await self._carry_out(plan, task)
        if not (problem or plan.hopeless) and self._unblocking.affected:
            problem = await self._sync_buffers(task)
        if problem and not any(self._ranks.ranks[rank].task for rank in before):
            await self._carry_out(HealPlan(hopeless=problem), task)
        unblocking, self._unblocking, self._is_checked = self._unblocking, Unblock("", {}), True
        has_groups = any(counters.per_group for counters in self._counters.values())
        ran = task.ranks if task.troubled else frozenset()
        plan = replace(plan, hopeless=problem or plan.hopeless)
        found, can_resume = self._inspections, self._ranks.can_resume
        return outcome.notes(plan, before, has_groups, found, unblocking, ran, can_resume)

    async def _sync_buffers(self, task: TaskRecord) -> str:
        """Copy DDP's buffers from the first rank. That is a collective, so it follows healing."""
        found = self._inspections
        if not (models := advice.buffers_to_sync(found)):
            return ""
        problem = await self._carry_out(HealPlan(sync_buffers=models), task)
        self._inspections = found  # from before the models were reset
        return problem

    async def _carry_out(self, plan: HealPlan, task: TaskRecord) -> str:
        """Returns what went wrong, if anything."""
        self._inspections = {}
        if not (task.recovering and (ranks := frozenset(self._living_counters()))):
            return ""
        healing = self._core.start_task(self._ranks, Run(ranks, replace(plan, scope=self._scope)))
        await wait_at_most(
            _HEAL_TIMEOUT_S, self._changed, lambda: not healing.busy or healing.problem
        )
        if healing.busy:  # they may be waiting for the rank that failed
            self._core.agents.send(self._ranks, CloseConnections(healing.number, self._scope))
            await wait_at_most(_GAP_S, self._changed, lambda: not healing.busy)
        return healing.problem or outcome.got_stuck(frozenset(healing.busy))


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # noqa: BLE001 - it would end the hub, and with it the allocation
        _log.exception("recovery failed")
