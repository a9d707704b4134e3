"""What happens on the ranks. Events are journalled, so their names and fields are a stored format.

A task is one piece of work for a set of ranks: a cell, a debugger, a call or a healing.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .codec import Message, UnknownType, decode
from .errors import Code
from .ranks import Ranks

JOURNAL_VERSION = 1
WIDGET_ID = "widget-"  # begins the display id of one of ipywidgets
RESTARTED = "was restarted"  # as a cause of death


class RankState(enum.Enum):
    IDLE = "idle"
    RUNNING = "running"
    WAITING = "waiting"  # for a rank that is paused or will not come
    PAUSED = "paused"  # at a prompt
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    RELEASED = "released"  # from such a wait
    DEAD = "dead"

    @property
    def busy(self) -> bool:
        return self in _BUSY


_BUSY = (RankState.RUNNING, RankState.WAITING, RankState.PAUSED)

# Of ranks that did not finish a cell, those in an earlier state are the likelier cause.
BLAME = (RankState.DEAD, RankState.FAILED, RankState.INTERRUPTED, RankState.RELEASED)


class TaskKind(enum.Enum):
    CELL = "cell"
    DEBUG = "debug"
    CALL = "pull"  # any `Call`, such as a step of a push; journals have it by this word
    HEAL = "heal"


class Onward(enum.Enum):
    """How a rank goes on from the debugger."""

    STEP = "step"
    WATCH = "watch"  # until one of the breakpoints that were set at the prompt
    CONTINUE = "continue"
    QUIT = "quit"
    MUTE = "mute"  # and ignores breakpoint() for the rest of the cell

    @property
    def stays(self) -> bool:
        """Whether the debugger is still attached."""
        return self in (Onward.STEP, Onward.WATCH)


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str = ""
    lines: tuple[int, ...] = ()  # the line of each frame, to tell tracebacks of one shape apart
    time: float = field(default=0.0, compare=False)
    where: str = ""  # `in backward (cell 7, line 2)`
    code: Code | None = None


class JournalHeader(Message):
    version: int


class Event(Message, kw_only=True):
    task: int = 0
    ranks: Ranks = frozenset()


def read_events(lines: Iterable[bytes], tasks: Container[int]) -> Iterator[Event]:
    """From a journal. Events of a kind that a later release has added are left out."""
    for line in lines:
        with contextlib.suppress(UnknownType):
            if isinstance(event := decode(line).message, Event) and event.task in tasks:
                yield event


class Started(Event):
    kind: TaskKind
    cell: int  # the number that the notebook shows beside the cell
    kernel: int = field(default=0, kw_only=True)  # cells are numbered anew when this changes
    source: str
    is_script: bool = False  # a cell that runs one, on ranks of its own


class Text(Event):
    text: str
    time: float = 0.0  # in seconds since the hub started, so that one clock orders all output


class Display(Event):
    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False
    time: float = 0.0


class Cleared(Event):
    wait: bool


class Prompted(Event):
    prompt: str
    secret: bool = False
    command: bool = False  # whether this is pdb's own prompt


class Answered(Event):
    """The answer itself is left out, since it may be a password."""


class DebuggerOpened(Event):
    """Until `DebuggerClosed`, these ranks' output is the debugger's and not the cell's."""

    where: str
    at_breakpoint: bool  # one in the code, as opposed to a stop that a debugger asked for


class DebuggerClosed(Event):
    onward: Onward


class Finished(Event):
    state: RankState
    failure: Failure | None = None
    result: str = ""  # of a call, in JSON that only its caller reads
    can_resume: bool = False  # after a death, whether there is a snapshot


class Died(Event):
    cause: str
    stack: tuple[str, ...] = ()


class InterruptSent(Event):
    is_put_off: bool = False  # the ranks have not been sent it yet, as they may be in mid-step
    was_put_off: bool = False  # now they have


class StoppingAtStep(Event):
    """An interrupt will take effect once all ranks have ended the same step."""


class PausedAtStep(Event):
    """Until `Resumed`, these ranks are between two steps, and serve visits."""

    step: int


class Resumed(Event):
    pass


class Waiting(Event):
    """These ranks, and now no others, wait for one that is paused or will not come."""


class Stuck(Event):
    """Why these ranks are about to be released."""

    text: str


class Quiet(Event):
    """Where the ranks are, after a long time with no output."""

    text: str


class Recovering(Event):
    """The task goes on until `Recovered`, even once every rank has finished."""


class Recovered(Event):
    notes: tuple[str, ...]
    is_alarming: bool = False  # the user has to read them, even after interrupting the cell


class Notice(Event):
    """A warning of our own, as opposed to a rank's output."""

    text: str
    aside: bool = False  # it is about an earlier cell
