"""Where an agent keeps the one copy of a push that all of its ranks read."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import replace
from typing import IO

import psutil

from ....output.wording import size
from ....protocol.codec import Message
from ....protocol.errors import SpmdError
from ....protocol.events import TaskKind
from ....protocol.messages import Refused
from ....protocol.transfers import OpenPush, PushOpened
from ....transfer.direct import Listener
from ...common import network
from ...messages.agents import Task
from .push_tree import receive

_ALWAYS_FITS = 64 * 2**20


class PushStore:
    """Owns the copy's file. The agent's loop calls it, and a direct connection's thread writes."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._held, self._listening = contextlib.ExitStack(), contextlib.ExitStack()
        self._path = self._name = ""
        self._stored = 0

    def open(self, push: OpenPush, data: bytes, ranks_here: int) -> Message:
        self._listening.close()
        try:
            if not (self._path and push.name == self._name):
                self.drop()
                self._check_room(push.total, ranks_here, in_transit=bool(data or push.identity))
                if data or push.identity:  # or else the ranks read it from the notebook
                    self._name = push.name
                    self._create_file()
                    self._write(memoryview(data), 0)
            if not (identity := push.identity):
                return PushOpened()
            listener = Listener(
                lambda direct: receive(direct, push.total, identity.certificate, self._write),
                identity,
                network.own_addresses,
            )
        except SpmdError as error:
            return Refused(str(error))
        except (OSError, RuntimeError) as error:  # out of space, files or threads
            self.drop()
            return Refused(f"{self._node_name} cannot hold it: {error}.")
        self._listening.callback(listener.close)
        return PushOpened((listener.endpoint,), self._stored)

    def _check_room(self, total: int, ranks_here: int, in_transit: bool) -> None:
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

    def _create_file(self) -> None:
        self._file: IO[bytes]
        if hasattr(os, "memfd_create"):  # needs no disk, and goes with the agent
            self._file = self._held.enter_context(open(os.memfd_create("spmd-push"), "wb"))  # noqa: SIM115
            self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = self._held.enter_context(tempfile.NamedTemporaryFile("wb"))  # noqa: SIM115
            self._path = self._file.name

    def drop(self) -> None:
        self._listening.close()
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
