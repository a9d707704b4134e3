"""The hub's answer to %debug_rank: getting that rank to a prompt, whatever it is doing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from ....protocol import events
from ....protocol.codec import encode
from ....protocol.errors import SpmdError
from ....protocol.events import TaskKind
from ....protocol.messages import Debug, Debugging, Halt, Run
from ....protocol.work import PostMortem
from ...common.async_tools import wait_at_most
from ...common.stacks import describe_place
from .. import refusals
from ..core import Core
from ..prompt_owners import PromptOwners
from ..rank_set import RankSet
from ..recovery.coordinator import Recovery
from ..requests import Caller
from ..tasks import TaskRecord

_HEALING_S = 30
_POST_MORTEM_S = 20
_PEERS_S = 2  # a collective that lasts this long is not one of a running loop's
_OWN_WORK_S = 8


@dataclass
class DebuggerOpener:
    """It keeps no state, and runs on the hub's loop."""

    _core: Core
    _owners: PromptOwners
    _recovery: Recovery
    _notebook: Callable[[], bytes | None]  # gives the peer that is in control

    async def open(self, request: Debug, caller: Caller) -> None:
        """The reply comes with events that sum up the task so far."""
        rank_set, peer = self._core.state.current, caller.peer
        if healing := rank_set.recovering:
            await wait_at_most(_HEALING_S, healing.grown, lambda: not healing.recovering)
        rank = await self._choose(rank_set) if request.rank is None else request.rank
        refusals.check_alive(rank_set, frozenset({rank}))
        task = rank_set.ranks[rank].task
        if (owner := self._owners.by_rank.get(rank, peer)) != peer:
            where = "the notebook" if owner == self._notebook() else "a terminal"
            raise SpmdError(
                f"Rank {rank} is already at a prompt in {where}. Leave that one first, with c or q."
            )
        if request.task and (not task or task.number != request.task):
            raise SpmdError(f"Rank {rank} has left the cell.")
        if task:
            await self._halt(rank_set, peer, rank, task)
        else:
            task = await self._post_mortem(rank_set, peer, rank, request.cell)
        caller.reply(Debugging(task.number, rank, task.span.end), _summary(rank_set, task))

    async def _choose(self, rank_set: RankSet) -> int:
        stopped = [at for at, rank in enumerate(rank_set.ranks) if rank.stop]
        if stopped:
            return min(stopped, key=lambda rank: rank in self._owners.by_rank)
        cells = [task for task in rank_set.running_tasks() if task.kind is TaskKind.CELL]
        running = {rank for task in cells for rank in task.busy}
        cause = rank_set.root_cause()
        # A failure from before a running cell is not what the user is asking about.
        if cause is not None and all(
            task.number <= rank_set.ranks[cause].last_task for task in cells
        ):
            return cause
        if running:
            return min(running - await self._recovery.of(rank_set).waiters() or running)
        raise SpmdError(
            "There is nothing to debug: no rank is running or stopped, and none failed in its last "
            "cell. A failure is kept until the next cell runs on that rank."
        )

    async def _post_mortem(
        self, rank_set: RankSet, peer: bytes, rank: int, cell: int | None
    ) -> TaskRecord:
        ranks = refusals.post_mortem_ranks(rank_set, rank)
        task = self._core.start_task(rank_set, Run(ranks, PostMortem(), cell))
        self._owners.hold(peer, ranks)
        failed = self._core.state.tasks.get(rank_set.ranks[rank].last_task)
        if failed and not failed.busy:
            self._core.state.acknowledge(failed.number)
        await wait_at_most(_POST_MORTEM_S, task.grown, lambda: task.busy <= rank_set.prompting)
        return task

    async def _halt(self, rank_set: RankSet, peer: bytes, rank: int, task: TaskRecord) -> None:
        record = rank_set.ranks[rank]
        if task.kind is not TaskKind.CELL:
            raise SpmdError(f"Rank {rank} is busy with {task.title}. Try again in a moment.")
        if record.prompt and not record.stop:
            raise SpmdError(
                f"Rank {rank} is waiting for input. `%spmd_output cell={task.cell}` asks for it."
            )
        was_held = rank in self._owners.by_rank
        self._owners.hold(peer, [rank])
        if not record.stop:
            self._core.agents.send(rank_set, Halt(frozenset({rank})), [rank])

        def settled() -> bool:
            return rank not in task.busy or bool(record.stop and record.prompt)

        await wait_at_most(_PEERS_S, task.grown, settled)
        if not settled() and rank not in await self._recovery.of(rank_set).waiters():
            await wait_at_most(_OWN_WORK_S, task.grown, settled)
        seen = {} if settled() else await self._recovery.of(rank_set).probe(in_detail=True)
        if rank not in task.busy:
            raise SpmdError(f"Rank {rank} left the cell before it could be stopped.")
        if not settled():
            if not was_held:
                self._owners.withdraw(rank)
            place = describe_place(seen[rank].call, seen[rank].line) if rank in seen else ""
            stack = self._recovery.of(rank_set).describe(seen, frozenset({rank}))
            raise SpmdError(
                f"Rank {rank} cannot prompt until it is back in Python{place and ': it is '}{place}"
                f". It was not stopped.\n{stack}"
            )


def _summary(rank_set: RankSet, task: TaskRecord) -> bytes:
    ranks_of: dict[events.Event, set[int]] = defaultdict(set)
    for part in ("stop", "prompt"):
        for rank in task.busy:
            if event := getattr(rank_set.ranks[rank], part):
                ranks_of[replace(event, ranks=frozenset())].add(rank)
    now = [replace(event, ranks=frozenset(ranks)) for event, ranks in ranks_of.items()]
    waiting = frozenset(rank for rank in task.busy if rank_set.ranks[rank].waiting)
    now.append(events.Waiting(task=task.number, ranks=waiting))
    return b"".join([*task.span.milestones, *map(encode, now)])
