"""What an agent, its fork servers and its engines say to one another."""

from __future__ import annotations

from dataclasses import dataclass

from ...protocol.codec import Message


@dataclass(frozen=True)
class Warm(Message):
    """The fork server has finished its imports."""

    torch_version: str | None
    cuda_built: bool
    gpus: int


@dataclass(frozen=True)
class ForkStore(Message):
    """Comes with the socket to listen on."""


@dataclass(frozen=True)
class ForkEngine(Message):
    """Comes with the output pipe, the task socket, the side socket and the pipe for stacks."""

    rank: int
    env: dict[str, str]
    cpus: tuple[int, ...]
    gpu: int | None


@dataclass(frozen=True)
class EndChildren(Message):
    """Answered by `Warm`, once none is left."""


@dataclass(frozen=True)
class EngineExited(Message):
    rank: int
    code: int


@dataclass(frozen=True)
class EngineReady(Message):
    pid: int


@dataclass(frozen=True)
class Published(Message):
    """The agent has put an event in its place among the rank's text."""
