"""Requests and replies between a notebook and the hub, which passes some on to the agents."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from .codec import Message
from .errors import Code
from .events import RankState
from .ranks import Ranks
from .snapshots import SnapshotInfo
from .usage import Usage, exact_bands
from .work import Work

# Reasons for a hub's ending, which its folder also stores.
RELEASED = "it was released"
TOLD_TO_STOP = "it was told to stop"

_MAX_UNGROUPED = 32


@dataclass(frozen=True)
class NodeInfo:
    name: str
    python: str
    python_version: str
    torch_version: str | None
    cwd: str
    devices: str
    activated: str = ""  # an active venv or conda environment that `python` is not part of


@dataclass(frozen=True)
class RankStatus:
    """One rank: its `state`, resident `memory` in bytes, and where it is or why it failed.

    Where NVML answers, `gpu_use` is its GPU's load in percent, and `gpu_memory` the bytes in use.
    """

    rank: int
    node: str
    state: RankState
    pid: int | None = None
    memory: int | None = None
    detail: str = ""
    gpu_use: int | None = None
    gpu_memory: int | None = None


@dataclass(frozen=True)
class RankGroup:
    """One row of the status: one rank or, in a large job, all that are in one state and place."""

    ranks: Ranks
    nodes: int
    first_node: str
    state: RankState
    detail: str
    memory: tuple[int, ...]  # the least and the most, if any is known


def group_ranks(ranks: Sequence[RankStatus]) -> tuple[RankGroup, ...]:
    groups: dict[object, list[RankStatus]] = {}
    for status in ranks:
        alike = (status.state, status.detail)
        groups.setdefault(alike if len(ranks) > _MAX_UNGROUPED else status, []).append(status)
    return tuple(map(_as_group, groups.values()))


def _as_group(alike: list[RankStatus]) -> RankGroup:
    first, amounts = alike[0], sorted(each.memory for each in alike if each.memory is not None)
    ranks, nodes = frozenset(each.rank for each in alike), len({each.node for each in alike})
    return RankGroup(
        ranks, nodes, first.node, first.state, first.detail, (*amounts[:1], *amounts[-1:])
    )


# Notebook to hub, each followed by its reply.


class Done(Message):
    """The reply to a request that has nothing else to say."""


class Attach(Message):
    """Take control of the allocation."""


class GetShape(Message):
    pass


class Attached(Message):
    nodes: tuple[NodeInfo, ...]  # those that have ranks
    procs: int
    attended: bool = False  # whether the notebook in control is connected
    may_change: bool = False  # a restart has been asked for, and has not begun
    snapshot: SnapshotInfo | None = None
    has_setup: bool = False  # the hub wants to be told of pushes


class Restart(Message):
    """Answered by `Attached`. The hub passes it on to the agents, which then join again."""

    cold: bool
    nodes: int | None = None
    procs: int | None = None


class StageScript(Message):
    """Start fresh ranks for the `Run` of a script. Answered by `Done`."""

    nodes: int | None
    procs: int | None
    cold: bool
    env: dict[str, str]


class Run(Message):
    """Start a task and follow it."""

    ranks: Ranks
    work: Work
    cell: int | None = None  # the number that the notebook shows beside it
    background: bool = False  # answered by `Begun`, and not followed
    kernel: int = field(default_factory=os.getpid)  # a restarted one numbers its cells anew
    at_once: bool = False  # also on ranks that are busy, in a thread


class PauseLoop(Message):
    """Hold the cells of these ranks between two steps. Until then, `Run`s are served there."""

    ranks: Ranks
    needs_steps: bool = False  # refuse, and do not wait, if a rank has no optimizer
    with_gradients: bool = False  # just before an optimizer steps, and not between steps


class LoopPaused(Message):
    ranks: Ranks  # none if they were idle
    step: int = 0
    tasks: tuple[int, ...] = ()  # of their cells


class Begun(Message):
    cell: int


class Follow(Message):
    """Send the events of a task from a position in the journal, or from the task's start."""

    task: int
    position: int = 0


class Page(Message):
    """Its payload is journal lines. After a `last` page, a new Follow gets more."""

    task: int
    position: int
    caught_up: bool
    last: bool


class FindCell(Message):
    cell: int | None  # the latest if None


class CellFound(Message):
    tasks: tuple[int, ...]
    running: bool


class FindRunning(Message):
    """Answered by `CellFound`, with the tasks of all cells that have not ended."""

    ranks: Ranks | None = None  # only the cells of these


class Debug(Message):
    """Get a rank to a prompt: where it has stopped, where it failed, or where it is now."""

    rank: int | None
    cell: int | None = None
    task: int = 0  # if given, the rank has to be running it


class Debugging(Message):
    """Its payload is events that sum up the task as far as `position`."""

    task: int
    rank: int
    position: int


class Claim(Message):
    """Ask to be the one who answers these ranks' prompts. The reply has those that were granted."""

    ranks: Ranks


class GetStatus(Message):
    """The less it asks for, the less it disturbs: with neither, no rank notices."""

    places: bool = True
    stacks: bool = True
    pooled: bool = False  # only the usage is wanted, in bands
    grouped: bool = False  # only the rows of %spmd_status are


class StatusReport(Message):
    ranks: tuple[RankStatus, ...]
    stacks: str = ""  # of the busy ranks
    sources: tuple[str, ...] = ()  # by rank, the line of a cell that it is running
    pooled: Usage | None = None  # in place of the ranks
    snapshot: SnapshotInfo | None = None
    groups: tuple[RankGroup, ...] = ()  # in place of the ranks too

    def usage(self) -> Usage:
        return self.pooled or Usage(
            exact_bands({status.rank: status.memory for status in self.ranks}, 2**20),
            exact_bands({status.rank: status.gpu_use for status in self.ranks}),
            exact_bands({status.rank: status.gpu_memory for status in self.ranks}, 2**20),
        )


class Release(Message):
    pass


class Ending(Message):
    """The hub has begun to end."""

    reason: str


class ControlTaken(Message):
    """Another notebook has attached."""


class Refused(Message):
    reason: str
    code: Code | None = None
    failed_task: int = 0  # a background cell whose failure is the reason


# Notebook to hub, with no reply.


class Interrupt(Message):
    task: int | None = None  # every running task if None


class RenewPause(Message):
    pass


class ResumeLoop(Message):
    pass


class Reply(enum.Enum):
    """To `input()`, all but text are end-of-file."""

    TEXT = "text"
    END_OF_FILE = "end of file"
    NO_PROMPT = "no prompt"  # the front end cannot ask
    SHOW = "show"  # where the debugger is
    CONTINUE = "continue"
    QUIT = "quit"


class Answer(Message):
    ranks: Ranks = frozenset()
    text: str = ""
    reply: Reply = Reply.TEXT


class Leave(Message):
    """Give up every claim. Ranks in the debugger run on."""

    task: int = 0  # one that the sender has stopped following before its end


class Acknowledge(Message):
    """The user has seen how this background cell ended."""

    task: int


class Halt(Message):
    """Open the debugger where these ranks are. `abandon` ends a command that one is running."""

    ranks: Ranks
    abandon: bool = False
