"""What the hub and the agents say to each other, besides events and the notebook's requests."""

from __future__ import annotations

from dataclasses import dataclass

from ...protocol.codec import Message
from ...protocol.messages import NodeInfo, Run


@dataclass(frozen=True)
class ToRanks(Message):
    """Its payload is a frame for the engines of this rank set."""

    rank_set: int


@dataclass(frozen=True)
class FromRanks(Message):
    """Its payload is a frame, an event or `Reports`, from the engines of this incarnation."""

    incarnation: int


@dataclass(frozen=True)
class Join(Message):
    """An agent is ready to launch the notebook's ranks, at the start or after `Restart`."""

    node: int
    info: NodeInfo
    reachable: tuple[str, ...]  # which of the first node's addresses this node can connect to
    store_port: int


@dataclass(frozen=True)
class Launch(Message):
    """Fork the engines of a rank set. Answered by `Done`."""

    rank_set: int
    incarnation: int
    is_script: bool
    master_addr: str
    master_port: int
    nodes: int
    procs: int


@dataclass(frozen=True)
class NotStarted(Message):
    """In place of the reply to any step of a restart or of a script's start."""

    problem: str


@dataclass(frozen=True)
class Task(Message):
    """From the hub. The agent fills in the last two fields."""

    task: int
    run: Run
    pushed: str = ""  # for a call, the path of the payload that the notebook has sent ahead
    after_sync: bool = False  # files have come that the engine's import caches may not know


@dataclass(frozen=True)
class PrepareScript(Message):
    """End the last script's engines, and have a fork server and a store for the next."""

    nodes: int
    procs: int
    cold: bool
    env: dict[str, str]


@dataclass(frozen=True)
class ScriptPrepared(Message):
    store_port: int = 0
    gpu_memory: int = 0  # the most that is in use on any of the node's GPUs


@dataclass(frozen=True)
class KillScript(Message):
    pass


@dataclass(frozen=True)
class EndScript(Message):
    """Answered by `Done` once its processes are gone."""


@dataclass(frozen=True)
class Ping(Message):
    """The hub learns by sending it that an agent has gone. Agents echo it."""


@dataclass(frozen=True)
class Credit(Message):
    """An agent asks to send more output, and the hub echoes this when it may."""


@dataclass(frozen=True)
class Stop(Message):
    pass


@dataclass(frozen=True)
class Stopped(Message):
    pass
