"""The hub's watch over the ranks: it frees those that are stuck, and has the groups healed.

Ranks are freed all at once, and only when nothing moves: closing a gloo connection in the middle of
a transfer leaves its reader stuck for good. So they wait while any other rank does its own work.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from ...output.stacks import group_stacks
from ...output.wording import duration
from ...protocol import events
from ...protocol.codec import to_json
from ...protocol.events import RankState, TaskKind
from ...protocol.messages import Run
from ...protocol.ranks import Ranks, name_ranks
from ..fleet import Fleet
from ..lifetime import Spawn, wait_at_most
from ..tasks import TaskRecord
from ..world import World
from . import advice, diagnosis
from .reports import Free, HealPlan, Inspection, Ledger, Probe, Sighting
from .summaries import Likenesses, Reports

_TICK_S = 0.1  # also how long gloo has to be still
_NCCL_STILL_S = 1.0  # longer, because a wait for the GPU looks like any other long call
_GAP_PER_NODE_S = 0.008
_GAP_IN_TROUBLE_S = 0.5
_GAP_S = 2.0
_QUIET_S = 15.0
_HEAL_TIMEOUT_S = 180
_HEALED = "The process groups were healed, and the variables kept."
_RESTART = "The variables can still be read and saved. %spmd_restart gives fresh ranks."

Seen = dict[int, Sighting]


class Supervisor:
    def __init__(
        self,
        world: World,
        fleet: Fleet,
        emit: Callable[[events.Event], None],
        start_task: Callable[[Run], TaskRecord],
        spawn: Spawn,
    ) -> None:
        self._world, self._fleet, self._spawn = world, fleet, spawn
        self._emit, self._start_task = emit, start_task
        self._changed = asyncio.Event()
        self._changed_at = self._probe_at = self._paused_at = 0.0
        self._casts = 0  # how often a script's ranks and the notebook's have changed places
        self.forget()

    def forget(self) -> None:
        """The ranks are new."""
        self._ledgers: dict[int, Ledger] = {}
        self._unchecked = False  # a ledger has changed since they were last found in step
        self._freed = False
        self._inspections: dict[int, Inspection] = {}
        self._seen: Seen = {}
        self._still_since: dict[int, float] = {}
        self._traffic_is_still = False
        self._compared: dict[int, float] = {}

    def set_aside(self) -> None:
        """The notebook's ranks, for a script's, which report no ledgers and are never healed."""
        self._aside = self._ledgers, self._unchecked, self._freed
        self.forget()
        self._casts += 1

    def take_back(self) -> None:
        self.forget()
        self._ledgers, self._unchecked, self._freed = self._aside
        self._casts += 1

    def receive(self, reports: Reports) -> None:
        for shared in reports.ledgers:
            self._ledgers |= dict.fromkeys(shared.ranks, shared.ledger)
            self._unchecked = True
        for found in reports.inspections:
            self._inspections |= dict.fromkeys(found.ranks, found.inspection)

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
        return frozenset(diagnosis.waits(_ledgers_of(await self.look())))

    async def look(self, in_detail: bool = False) -> Seen:
        replies = await self._fleet.ask(Probe(in_detail), Likenesses)
        groups = (group for reply in replies for group in reply.groups)
        return {sighting.rank: sighting for group in groups for sighting in group.sightings()}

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
        return _GAP_PER_NODE_S * len(self._fleet.nodes)

    async def _probe(self) -> bool:
        """Update what is known of the ranks. False if their tasks changed meanwhile."""
        changed_at, before, casts = self._changed_at, self._seen, self._casts
        seen = await self.look()
        if casts != self._casts:
            return False
        self._seen = seen
        now = time.monotonic()
        self._still_since = {
            rank: self._still_since.get(rank, now - _TICK_S)
            for rank, sighting in seen.items()
            if sighting.progress is not None and sighting == before.get(rank)
        }
        self._traffic_is_still = all(
            rank in before and sighting.traffic == before[rank].traffic
            for rank, sighting in seen.items()
        )
        return changed_at == self._changed_at

    def _still(self) -> Ranks:
        patience = _NCCL_STILL_S if _uses_nccl(_ledgers_of(self._seen)) else 0.0
        limit = time.monotonic() - patience
        return frozenset(rank for rank, since in self._still_since.items() if since <= limit)

    async def _examine(self) -> None:
        if not await self._probe():
            return
        world, still = self._world, self._still()
        running = world.ranks_in(RankState.RUNNING, RankState.WAITING)
        gone = frozenset(at for at, rank in enumerate(world.ranks) if rank.task is None)
        unmatched = {} if self._freed else diagnosis.waits(_ledgers_of(self._seen))
        prompting = world.prompting
        stuck = diagnosis.doomed(unmatched, gone | prompting)
        deaf = any(
            task and (task.interrupted or task.stopped) and not self._seen[rank].heard_interrupt
            for rank in running & still
            for task in [world.ranks[rank].task]
        )
        now = time.monotonic()
        longest = _GAP_IN_TROUBLE_S if gone else _GAP_S
        self._probe_at = now + max(self._shortest_gap, min(longest, (now - self._changed_at) / 5))
        waited = {r: now - max(self._still_since[r], self._paused_at) for r in still & running}
        overdue = {} if self._freed else diagnosis.overdue(self._seen, unmatched, waited)
        if stuck and still >= world.alive and stuck.keys() >= world.alive - gone:
            await self._free(stuck, gone)
        elif (deaf or overdue) and self._traffic_is_still:
            await self._free(overdue, gone)
        elif still >= world.alive and not prompting and (clashes := await self._clashes()):
            await self._free(clashes, gone)
        else:
            self._show_waiting(frozenset(stuck) & still & running)

    async def _clashes(self) -> dict[int, diagnosis.Wait]:
        """Looked for once each time that all ranks have come to rest, since it takes a while."""
        if self._freed or not self._traffic_is_still or self._compared == self._still_since:
            return {}
        self._compared, casts = self._still_since, self._casts
        seen = await self.look(in_detail=True)
        return diagnosis.clashes(seen) if casts == self._casts else {}

    def _show_waiting(self, waiting: Ranks) -> None:
        if waiting != self._world.ranks_in(RankState.WAITING):
            for task in self._world.running_tasks():
                self._emit(events.Waiting(task=task.number, ranks=waiting & task.busy))

    async def _free(
        self, stuck: Mapping[int, diagnosis.Wait], gone: Ranks, ended: TaskRecord | None = None
    ) -> None:
        seen, casts = self._seen, self._casts
        # Reading torch's record of collectives takes a while, and a stack usually has the name.
        if any(not seen[rank].call for rank in stuck):
            seen = seen | await self.look(in_detail=True)
        if casts != self._casts:
            return
        lines: dict[tuple[int, str], set[int]] = defaultdict(set)
        for rank, wait in stuck.items():
            if task := ended or self._world.ranks[rank].task:
                task.troubled = True
                lines[task.number, diagnosis.explain(wait, seen[rank], gone)].add(rank)
        for (number, text), ranks in sorted(lines.items(), key=lambda line: min(line[1])):
            self._emit(events.Stuck(text, task=number, ranks=frozenset(ranks)))
        self._freed = self._unchecked = True
        self._fleet.broadcast(Free(self._world.tasks.latest))

    async def _explain_silence(self) -> None:
        for task in self._world.running_tasks():
            silence = time.monotonic() - max(task.heard_at, self._paused_at)
            if silence > max(_QUIET_S, 2 * task.silence_explained):
                task.silence_explained = silence
                stacks = self.describe(await self.look(in_detail=True), frozenset(task.busy))
                text = f"No output for {duration(silence)}. Nothing was stopped.\n{stacks}"
                if task.busy:
                    self._emit(events.Quiet(text, task=task.number))

    @staticmethod
    def describe(seen: Seen, ranks: Ranks) -> str:
        """The stacks of busy ranks, grouped, and whom they wait for."""
        unmatched = diagnosis.waits(_ledgers_of(seen))
        stacks = {}
        for rank in ranks:
            stacks[rank] = seen[rank].stack if rank in seen else ("its node is not answering",)
            if rank in unmatched:
                stacks[rank] += (f"waiting for {name_ranks(unmatched[rank][0].peers)}",)
        return group_stacks(stacks)

    def end_of(self, task: TaskRecord) -> None:
        """Called before a task's last finish is journalled. May keep it open, to recover."""
        world = self._world
        if task.kind is TaskKind.HEAL or world.busy or world.recovering or world.aside:
            return
        failed = task.troubled and task.kind is TaskKind.CELL
        if self._unchecked and not self._freed and diagnosis.in_step(self._living_ledgers()):
            self._unchecked = False
        if self._unchecked or (failed and any(each.tallies for each in self._ledgers.values())):
            self._emit(events.Recovering(task=task.number))
            self._spawn(self._recover(task))

    def _living_ledgers(self) -> dict[int, Ledger]:
        empty = Ledger()
        return {rank: self._ledgers.get(rank, empty) for rank in self._world.alive}

    async def _recover(self, task: TaskRecord) -> None:
        notes = [f"Healing failed; the job's log says why. {_RESTART}"]
        with _logging_errors():
            notes = await self._heal(task) if await self._come_to_rest(task) else []
        task.alarming |= notes not in ([], [_HEALED])
        if task.recovering:  # unless the ranks were restarted meanwhile
            self._emit(events.Recovered(tuple(notes), task=task.number))

    async def _come_to_rest(self, task: TaskRecord) -> bool:
        """Free what the task has left unmatched. False if threads are still communicating."""
        if self._freed or not self._unchecked:
            return True
        await self._probe()
        while True:
            before = self._seen
            await asyncio.sleep(_TICK_S)
            await self._probe()
            if task.recovering and self._still_since.keys() >= self._world.alive:
                break
            at_work = any(
                seen.progress is None or seen.progress != before.get(rank, seen).progress
                for rank, seen in self._seen.items()
            )
            # After a failure, the next cell must not meet the groups as they are.
            if not task.recovering or (at_work and not task.troubled):
                return False
        self._ledgers |= _ledgers_of(self._seen)
        if not diagnosis.in_step(ledgers := self._living_ledgers()):
            everyone = frozenset(range(len(self._world.ranks)))
            damaged = any(ledger.damaged for ledger in ledgers.values())
            unmatched = {} if damaged else diagnosis.waits(ledgers)
            await self._free(
                {rank: first for rank, (first, *_) in unmatched.items()}, everyone, task
            )
        return True

    async def _heal(self, task: TaskRecord) -> list[str]:
        ledgers, rebuild = self._living_ledgers(), self._freed
        dead = self._world.ranks_in(RankState.DEAD)
        plan = HealPlan(
            rebuild,
            rebuild or any(ledger.mid_step for ledger in ledgers.values()),
            diagnosis.partial_groups(ledgers),
            max((ledger.group_count for ledger in ledgers.values()), default=0),
            f"{name_ranks(dead)} died" if dead and rebuild else "",
        )
        problem = await self._carry_out(plan, task)
        if problem and not self._world.busy:
            await self._carry_out(HealPlan(hopeless=problem), task)
        self._freed = self._unchecked = False
        had_groups = any(not t.destroyed for ledger in ledgers.values() for t in ledger.tallies)
        notes = []
        if cause := problem or plan.hopeless:
            notes += [f"The process groups cannot be healed: {cause}. {_RESTART}"] * had_groups
        elif rebuild and had_groups:
            notes.append(_outcome(plan, any(each.tallies for each in self._ledgers.values())))
        if partial := [rank for rank, found in self._inspections.items() if found.lost_own_group]:
            notes.append(
                f"The process group on {name_ranks(partial)} was destroyed: only one that has all "
                "ranks, under their own numbers, can be healed. Initialise it again."
            )
        if task.troubled:
            ran = {rank: ledgers[rank] for rank in task.ranks & ledgers.keys()}
            notes += advice.advise(ran, self._inspections, rebuild and _uses_nccl(ledgers))
        cut_short = (plan.reset or task.troubled) and not cause
        return notes + advice.gradient_advice(self._inspections) * cut_short

    async def _carry_out(self, plan: HealPlan, task: TaskRecord) -> str:
        """Returns what went wrong, if anything."""
        self._inspections = {}
        if not task.recovering or not self._world.alive:
            return ""
        healing = self._start_task(Run(TaskKind.HEAL, self._world.alive, to_json(plan)))
        await wait_at_most(
            _HEAL_TIMEOUT_S, self._changed, lambda: not healing.busy or healing.problem
        )
        if healing.busy:  # they may be waiting for the rank that failed
            self._fleet.broadcast(Free(self._world.tasks.latest))
            await wait_at_most(_GAP_S, self._changed, lambda: not healing.busy)
        return healing.problem or (f"{name_ranks(healing.busy)} got stuck" if healing.busy else "")


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # noqa: BLE001 - it would end the hub, and with it the allocation
        traceback.print_exc()


def _ledgers_of(seen: Seen) -> dict[int, Ledger]:
    return {rank: sighting.ledger for rank, sighting in seen.items() if sighting.ledger}


def _uses_nccl(ledgers: diagnosis.Ledgers) -> bool:
    return any(t.backend == "nccl" for ledger in ledgers.values() for t in ledger.tallies)


def _outcome(plan: HealPlan, any_left: bool) -> str:
    if not any_left:
        return "Only some ranks had a process group, so it was destroyed. Initialise it again."
    dropped = " Groups that only some of their ranks had were destroyed." * bool(plan.drop)
    return _HEALED + dropped
