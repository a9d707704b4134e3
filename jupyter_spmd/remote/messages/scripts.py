"""What the hub asks of the agents about a script's engines."""

from __future__ import annotations

from dataclasses import dataclass

from ...protocol.codec import Message
from ...protocol.messages import Launch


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
class LaunchScript(Launch):
    """From now on, tasks, probes and debuggers are for the script's engines."""


@dataclass(frozen=True)
class KillScript(Message):
    pass


@dataclass(frozen=True)
class EndScript(Message):
    """Answered by `Launched` once its processes are gone."""
