"""A set of ranks that run together, and what the hub knows of each."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ...protocol import events
from ...protocol.events import BLAME, Failure, RankState
from ...protocol.ranks import Ranks
from .tasks import TaskRecord

DEBUGGABLE = (RankState.FAILED, RankState.INTERRUPTED, RankState.RELEASED)


@dataclass(slots=True)
class RankRecord:
    incarnation: int  # the number of the launch that started its process
    outcome: RankState = RankState.IDLE  # of its last cell, which a call or pdb does not change
    failure: Failure | None = None
    last_task: int = 0  # that cell's
    task: TaskRecord | None = None
    prompt: events.Prompted | None = None
    stop: events.DebuggerOpened | None = None
    waiting: bool = False

    @property
    def state(self) -> RankState:
        if self.task is None:
            return self.outcome
        if self.prompt:
            return RankState.PAUSED
        return RankState.WAITING if self.waiting else RankState.RUNNING


class Life(enum.Enum):
    STARTING = "starting"
    READY = "ready"
    RETIRED = "retired"  # a restart or the next script has taken its place


class RankSet:
    """The notebook's ranks since their last restart, or those of one run of a script.

    Only `HubState` changes it. All else reads it, on the hub's loop.
    """

    def __init__(self, launch: int, nodes: int, procs: int, is_script: bool) -> None:
        self.id, self.nodes, self.procs, self.is_script = launch, nodes, procs, is_script
        self.life = Life.STARTING
        self.ranks = [RankRecord(launch) for _ in range(nodes * procs)]
        self.has_run = False
        self.can_resume = False  # there is a snapshot
        self.recovering: TaskRecord | None = None
        # These repeat what the records say, so that an event costs no more than its own ranks.
        self.running: dict[int, TaskRecord] = {}
        self.dead: set[int] = set()
        self.prompting: set[int] = set()
        self.in_debugger: set[int] = set()
        self.visits: dict[int, TaskRecord] = {}
        self.between_steps: dict[int, int] = {}  # the ranks that have paused, and after which step

    def node_of(self, rank: int) -> int:
        return rank // self.procs

    def ranks_on(self, node: int) -> Ranks:
        return frozenset(range(len(self.ranks))[node * self.procs : (node + 1) * self.procs])

    def ranks_in(self, *states: RankState) -> Ranks:
        return frozenset(at for at, rank in enumerate(self.ranks) if rank.state in states)

    def of_incarnation(self, ranks: Ranks, incarnation: int) -> Ranks:
        known, size = self.ranks, len(self.ranks)
        return frozenset(r for r in ranks if r < size and known[r].incarnation == incarnation)

    def running_tasks(self) -> list[TaskRecord]:
        return list(self.running.values())

    @property
    def alive(self) -> Ranks:
        return frozenset(range(len(self.ranks))) - self.dead

    @property
    def is_at_work(self) -> bool:
        """Whether any rank runs, as opposed to being at a prompt or waiting for one that is."""
        return bool(self.running) and any(rank.state is RankState.RUNNING for rank in self.ranks)

    @property
    def paused(self) -> bool:
        """Whether any rank is at a prompt, or is running a command for its debugger."""
        return bool(self.prompting or self.in_debugger)

    def is_at_a_prompt(self, task: TaskRecord) -> bool:
        return not task.busy.isdisjoint(self.prompting | self.in_debugger)

    def root_cause(self) -> int | None:
        """The rank whose failure explains the others of the latest cell that had any."""
        failures = [
            (-rank.last_task, BLAME.index(rank.outcome), rank.failure.time, at)
            for at, rank in enumerate(self.ranks)
            if rank.state in DEBUGGABLE and rank.failure
        ]
        return min(failures)[-1] if failures else None
