"""How the hub brings the ranks of a running loop to one moment between two steps."""

from __future__ import annotations

import enum

from ...protocol.codec import Message
from ...protocol.ranks import Ranks
from .recovery import Probe

STEP_PATIENCE_S = 10  # an interrupt waits this long for the end of a step


class HoldAtStep(Probe):
    """These ranks say how many steps they have taken, and pass no further one until `AtStep`."""

    ranks: Ranks = frozenset()
    tasks: tuple[int, ...] = ()  # theirs, which this may overtake on its way


class StepAction(enum.Enum):
    GO_ON = "go on"
    PAUSE = "pause"  # and serve visits, until the next order
    PAUSE_BEFORE = "pause before"  # the same, but as the next optimizer is about to step
    STOP = "stop"
    KEEP = "keep"  # take a snapshot, if a step is given; any other order stays in force


class AtStep(Message):
    """What to do at the first moment with at least that many steps taken in that task."""

    ranks: Ranks
    task: int
    action: StepAction
    step: int = 0
