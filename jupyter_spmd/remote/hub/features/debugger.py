"""The hub's answer to %debug_rank: getting that rank to a prompt, whatever it is doing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from ....protocol import events
from ....protocol.codec import encode
from ....protocol.errors import SpmdError
from ....protocol.events import TaskKind
from ....protocol.messages import Debug, Debugging, Halt, Run
from ....protocol.work import PostMortem
from ...common.async_tools import wait_at_most
from ...common.stacks import describe_place
from ..agents import Agents
from ..prompt_owners import PromptOwners
from ..recovery.coordinator import Coordinator
from ..state import HubState
from ..tasks import TaskRecord

_HEALING_S = 30
_POST_MORTEM_S = 20
_PEERS_S = 2  # a collective that lasts this long is not one of a running loop's
_OWN_WORK_S = 8


class DebuggerOpener:
    def __init__(
        self,
        world: HubState,
        agents: Agents,
        owners: PromptOwners,
        coordinator: Coordinator,
        start_task: Callable[[Run], TaskRecord],
    ) -> None:
        self._world, self._agents, self._owners = world, agents, owners
        self._coordinator, self._start_task = coordinator, start_task

    async def open(
        self, peer: bytes, request: Debug, notebook: bytes | None
    ) -> tuple[Debugging, bytes]:
        """The reply, and events that sum up the task so far."""
        world = self._world
        if healing := world.recovering:
            await wait_at_most(_HEALING_S, healing.grown, lambda: not healing.recovering)
        rank = await self._choose() if request.rank is None else request.rank
        world.check_alive(frozenset({rank}))
        task = world.ranks[rank].task
        if (owner := self._owners.by_rank.get(rank, peer)) != peer:
            where = "the notebook" if owner == notebook else "a terminal"
            raise SpmdError(
                f"Rank {rank} is already at a prompt in {where}. Leave that one first, with c or q."
            )
        if request.task and (not task or task.number != request.task):
            raise SpmdError(f"Rank {rank} has left the cell.")
        if task:
            await self._halt(peer, rank, task)
        else:
            task = await self._post_mortem(peer, rank, request.cell)
        return Debugging(task.number, rank, task.end), self._summary(task)

    async def _choose(self) -> int:
        world = self._world
        stopped = [at for at, rank in enumerate(world.ranks) if rank.stop]
        if stopped:
            return min(stopped, key=lambda rank: rank in self._owners.by_rank)
        cells = [task for task in world.running_tasks() if task.kind is TaskKind.CELL]
        running = {rank for task in cells for rank in task.busy}
        cause = world.root_cause()
        # A failure from before a running cell is not what the user is asking about.
        if cause is not None and all(task.number <= world.ranks[cause].last_task for task in cells):
            return cause
        if running:
            return min(running - await self._coordinator.waiters() or running)
        raise SpmdError(
            "There is nothing to debug: no rank is running or stopped, and none failed in its last "
            "cell. A failure is kept until the next cell runs on that rank."
        )

    async def _post_mortem(self, peer: bytes, rank: int, cell: int | None) -> TaskRecord:
        ranks = self._world.post_mortem_ranks(rank)
        task = self._start_task(Run(ranks, PostMortem(), cell))
        self._owners.hold(peer, ranks)
        if (failed := self._world.tasks.get(self._world.ranks[rank].last_task)) and not failed.busy:
            self._world.acknowledge(failed.number)
        await wait_at_most(_POST_MORTEM_S, task.grown, lambda: task.busy <= self._world.prompting)
        return task

    async def _halt(self, peer: bytes, rank: int, task: TaskRecord) -> None:
        record = self._world.ranks[rank]
        if task.kind is not TaskKind.CELL:
            raise SpmdError(f"Rank {rank} is busy with {task.title}. Try again in a moment.")
        if record.prompt and not record.stop:
            raise SpmdError(
                f"Rank {rank} is waiting for input. `%spmd_output cell={task.cell}` asks for it."
            )
        was_held = rank in self._owners.by_rank
        self._owners.hold(peer, [rank])
        if not record.stop:
            self._agents.send([rank], Halt(frozenset({rank})))

        def settled() -> bool:
            return rank not in task.busy or bool(record.stop and record.prompt)

        await wait_at_most(_PEERS_S, task.grown, settled)
        if not settled() and rank not in await self._coordinator.waiters():
            await wait_at_most(_OWN_WORK_S, task.grown, settled)
        seen = {} if settled() else await self._coordinator.look(in_detail=True)
        if rank not in task.busy:
            raise SpmdError(f"Rank {rank} left the cell before it could be stopped.")
        if not settled():
            if not was_held:
                self._owners.withdraw(rank)
            place = describe_place(seen[rank].call, seen[rank].line) if rank in seen else ""
            raise SpmdError(
                f"Rank {rank} cannot prompt until it is back in Python{place and ': it is '}{place}"
                f". It was not stopped.\n{self._coordinator.describe(seen, frozenset({rank}))}"
            )

    def _summary(self, task: TaskRecord) -> bytes:
        ranks_of: dict[events.Event, set[int]] = defaultdict(set)
        for part in ("stop", "prompt"):
            for rank in task.busy:
                if event := getattr(self._world.ranks[rank], part):
                    ranks_of[replace(event, ranks=frozenset())].add(rank)
        now = [replace(event, ranks=frozenset(ranks)) for event, ranks in ranks_of.items()]
        waiting = frozenset(rank for rank in task.busy if self._world.ranks[rank].waiting)
        now.append(events.Waiting(task=task.number, ranks=waiting))
        return b"".join([*task.milestones, *map(encode, now)])
