"""What an agent, its fork servers and its engines say to one another."""

from __future__ import annotations

from ...protocol.codec import Message


class Warm(Message):
    """The fork server has finished its imports."""

    torch_version: str | None
    cuda_built: bool
    gpus: int


class ForkStore(Message):
    """Comes with the socket to listen on."""


class ForkEngine(Message):
    """Comes with the output pipe, the task socket, the side socket and the pipe for stacks."""

    rank: int
    env: dict[str, str]
    cpus: tuple[int, ...]
    gpu: int | None


class EndChildren(Message):
    """Answered by `Warm`, once none is left."""


class ImportMore(Message):
    """A rank may have to be replaced, and the others will then wait for its imports."""


class EngineExited(Message):
    rank: int
    code: int


class EngineReady(Message):
    pid: int


class Published(Message):
    """The agent has put an event in its place among the rank's text."""
