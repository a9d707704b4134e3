"""Where an agent keeps the one copy of a push that all of its ranks read."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import replace

import psutil

from ....output.wording import size
from ....protocol.codec import Message
from ....protocol.errors import SpmdError
from ....protocol.events import TaskKind
from ....protocol.messages import Refused
from ....protocol.transfers import OpenPush, PushChunk, PushOpened, PushStored
from ....transfer.direct import Listener
from ...common import network
from ...messages.agents import Task
from .push_tree import receive

_ALWAYS_FITS = 64 * 2**20


class PushStore:
    """Owns the copy's file. The agent's loop calls it, and a direct connection's thread writes."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._held = contextlib.ExitStack()
        self._path = self._name = ""
        self._stored = 0
        self._listener: Listener | None = None

    def store(self, chunk: PushChunk, data: bytes, ranks_here: int) -> Message:
        try:
            if chunk.start == 0:
                self.drop()
                self._check_room(chunk.total, ranks_here)
                self._open()
            if not self._path:
                return Refused(f"{self._node_name} no longer has the start of it. Push again.")
            self._write(memoryview(data), chunk.start)
        except SpmdError as error:
            return Refused(str(error))
        except OSError as error:
            self.drop()
            return Refused(f"{self._node_name} cannot hold it: {error}.")
        return PushStored(chunk.start)

    def open_endpoint(self, push: OpenPush, ranks_here: int) -> Message:
        self._close_endpoint()
        try:
            if not (push.identity and self._path and push.name == self._name):
                self.drop()
                self._check_room(push.total, ranks_here, in_transit=bool(push.identity))
            if not (identity := push.identity):
                return PushOpened((), 0)
            if not self._path:
                self._open()
            self._name = push.name
            self._listener = Listener(
                lambda direct: receive(direct, push.total, identity.certificate, self._write),
                identity,
                network.own_addresses,
            )
        except SpmdError as error:
            return Refused(str(error))
        except (OSError, RuntimeError):  # out of files or threads, so it will come in chunks
            return PushOpened((), 0)
        return PushOpened((self._listener.endpoint,), self._stored)

    def _check_room(self, total: int, ranks_here: int, in_transit: bool = True) -> None:
        """Running out of memory would kill ranks, and with them their variables."""
        needed = total * (in_transit + ranks_here)
        if needed > _ALWAYS_FITS and needed > (room := _room()):
            copies = "and one in transit take" if in_transit else "takes"
            raise SpmdError(
                f"A copy for each rank {copies} {size(needed)} on "
                f"{self._node_name}, where the job has {size(max(room, 0))} free. "
                "Push to fewer ranks=, or have each rank read its part from a file."
            )

    def _write(self, data: memoryview, start: int) -> None:
        self._file.seek(start)
        self._file.write(data)
        self._file.flush()
        self._stored = start + len(data)

    def _close_endpoint(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def _open(self) -> None:
        if hasattr(os, "memfd_create"):  # needs no disk, and goes with the agent
            self._file = self._held.enter_context(open(os.memfd_create("spmd-push"), "wb"))  # noqa: SIM115
            self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            folder = self._held.enter_context(tempfile.TemporaryDirectory(prefix="spmd-push-"))
            self._path = f"{folder}/payload"
            self._file = self._held.enter_context(open(self._path, "wb"))  # noqa: SIM115

    def drop(self) -> None:
        self._close_endpoint()
        self._path, self._stored = "", 0
        with contextlib.suppress(OSError):  # closing flushes, which may have failed before
            self._held.close()

    def addressed(self, task: Task) -> Task:
        """Add the path, for a call. A cell means that the push has been given up."""
        if task.run.work.kind is TaskKind.CELL:
            self.drop()
        return replace(task, pushed=self._path) if self._path else task


def _room() -> int:
    env, free = os.environ, int(psutil.virtual_memory().available)
    per_cpu = int(env.get("SLURM_MEM_PER_CPU", 0)) * int(env.get("SLURM_CPUS_ON_NODE", 0))
    if not (granted := 2**20 * (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_cpu)):
        return free
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            granted -= process.memory_full_info().pss
    return min(free, granted)
