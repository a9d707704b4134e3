"""How the hub has snapshots taken into the nodes' memory, and written from there."""

from __future__ import annotations

import enum

from ...protocol.codec import Message
from ...protocol.ranks import Ranks

SLOTS = 3  # for the newest snapshot, an older one that is being written, and the next


class PrepareKeeping(Message):
    """Check that the snapshots fit on the node, and start its writer."""

    sizes: tuple[int, ...]  # by rank
    marker: str  # a file that the hub has made in the snapshots' folder, if there is one


class KeepingPrepared(Message):
    problem: str = ""
    sees_folder: bool = False


class Grant(Message):
    """Lets each of these ranks take one snapshot into a slot. With no names, keeping is off."""

    number: int = 0
    ranks: Ranks = frozenset()
    names: tuple[str, ...] = ()
    steps: int = 0
    slot: int = 0
    after: tuple[int, ...] = ()  # only at a later position, which no rank can have used already
    held: tuple[int, ...] = ()  # the slots that are in use, the newest snapshot's first
    path: str = ""  # of the rank's file in `slot`, which the agent fills in
    newest_path: str = ""  # the same for the newest snapshot


class Taken(Message):
    rank: int
    grant: int
    task: int
    position: tuple[int, ...]  # a cell's task and its count of steps, or nothing in a call
    step: int
    size: int = 0
    seconds: float = 0.0  # from being asked to having it, at worst: one step and the copy
    problem: str = ""


class WritingStage(enum.Enum):
    SURVEY = "survey"  # each node lists what its ranks have
    PLAN = "plan"  # the first decides which writes what
    WRITE = "write"
    FINISH = "finish"  # the first writes the index


class WriteSnapshot(Message):
    """For the agents' writers, which leave each other notes in the folder."""

    stage: WritingStage
    slot: int
    folder: str
    nodes: int
    node: int = 0  # the agent fills in this and the rest
    ranks: tuple[int, ...] = ()
    paths: tuple[str, ...] = ()


class Written(Message):
    problem: str = ""
