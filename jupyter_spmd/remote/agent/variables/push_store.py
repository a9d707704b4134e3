"""Where an agent keeps the one copy of a push that all of its ranks read."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import psutil

from ....output.wording import size
from ....protocol.codec import Message
from ....protocol.errors import SpmdError
from ....protocol.events import TaskKind
from ....protocol.messages import Refused
from ....protocol.transfers import OpenPush, PushOpened
from ....transfer.direct import Listener
from ...common import network, node_memory
from ...messages.agents import Task
from .push_tree import receive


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
                    self._file, self._path = node_memory.memory_file("spmd-push")
                    self._held.enter_context(self._file)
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
        if needed > node_memory.ALWAYS_FITS and needed > (
            room := node_memory.room(psutil.Process())
        ):
            copies = "and one in transit take" if in_transit else "takes"
            raise SpmdError(
                f"A copy for each rank {copies} {size(needed)} on "
                f"{self._node_name}, where the job has {size(room)} free. "
                "Push to fewer ranks=, or have each rank read its part from a file."
            )

    def _write(self, data: memoryview, start: int) -> None:
        self._file.seek(start)
        self._file.write(data)
        self._file.flush()
        self._stored = start + len(data)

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
