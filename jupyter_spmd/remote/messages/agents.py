"""What the hub and the agents say to each other, besides events and the notebook's requests."""

from __future__ import annotations

from ...protocol.codec import Message
from ...protocol.messages import NodeInfo, Run
from ...protocol.ranks import Ranks


class ToRanks(Message):
    """Its payload is a frame for the engines of this rank set."""

    rank_set: int


class FromRanks(Message):
    """Its payload is a frame, an event or `Reports`, from the engines of this incarnation."""

    incarnation: int


class Join(Message):
    """An agent is ready to launch the notebook's ranks, at the start or after `Restart`."""

    node: int
    info: NodeInfo
    reachable: tuple[str, ...]  # which of the first node's addresses this node can connect to
    store_port: int


class Launch(Message):
    """Fork the engines of a rank set. Answered by `Done`."""

    rank_set: int
    incarnation: int
    is_script: bool
    master_addr: str
    master_port: int
    nodes: int
    procs: int
    replaces: Ranks | None = None  # only these ranks, of a set that runs already


class Renumber(Message):
    """From the next restart on, the agent has this node's ranks, as one before it was lost."""

    node: int


class CheckRestart(Message):
    """Find out that new ranks can start, while the old ones live. Answered by `Done`."""

    cold: bool


class NotStarted(Message):
    """In place of the reply to any step of a restart or of a script's start."""

    problem: str


class Task(Message):
    """From the hub. The agent fills in `pushed` and `after_sync`."""

    task: int
    run: Run
    pushed: str = ""  # for a call, the path of the payload that the notebook has sent ahead
    after_sync: bool = False  # files have come that the engine's import caches may not know
    is_visit: bool = False  # it runs beside the cell that its ranks are busy with


class PrepareScript(Message):
    """End the last script's engines, and have a fork server and a store for the next."""

    nodes: int
    procs: int
    cold: bool
    env: dict[str, str]


class ScriptPrepared(Message):
    store_port: int = 0
    gpu_memory: int = 0  # the most that is in use on any of the node's GPUs


class KillScript(Message):
    pass


class EndScript(Message):
    """Answered by `Done` once its processes are gone."""


class Ping(Message):
    """The hub learns by sending it that an agent has gone. Agents echo it."""


class Credit(Message):
    """An agent asks to send more output, and the hub echoes this when it may."""


class Stop(Message):
    pass


class Stopped(Message):
    pass
