"""Telling the hub of set-up cells and pushes, which it remembers for %spmd_resume."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace

from ...protocol.messages import Done
from ...protocol.ranks import Ranks
from ...protocol.snapshots import GetSetup, Push, SetSetup, Setup, SetupCell, StorePayload
from ...transfer.serialization import Payload
from ..connection.job_link import JobLink
from ..connection.requests import HubConnection
from . import setup_edits

MAX_PUSH_BYTES = 60 * 2**20  # it has to fit in one message from the hub
MAX_PUSHES_BYTES = 256 * 2**20
_PART_BYTES = 2**20


class SetupRecorder:
    """Holds pushes until there is a set-up, so that they cost no second upload without one."""

    def __init__(self, link: JobLink) -> None:
        self._link = link
        self._cell_id = ""  # of the %%spmd cell that is running; code may run many cells from one
        self.forget()

    def forget(self) -> None:
        """As the hub does at a restart."""
        self._cell_ids: set[str] = set()  # of the cells that are on record, as far as is known
        self._size = 0  # of the payloads on record
        self._unsent: dict[Push, bytes] = {}

    @contextlib.contextmanager
    def in_cell(self, cell_id: str, is_setup: bool) -> Iterator[None]:
        """For a %%spmd cell. One that has lost its `setup` is taken off the record."""
        self._cell_id = cell_id
        try:
            yield
        finally:
            self._cell_id = ""
        if cell_id in self._cell_ids and not is_setup:
            with self._link.connected() as connection:
                setup = self.send_pushes(connection)
                self.store(connection, setup_edits.without_cell(setup, cell_id))

    def unless_all(self, ranks: Ranks) -> Ranks | None:
        """So that all ranks are still meant when their number has changed."""
        return None if len(ranks) == self._link.world_size else ranks

    def note_push(self, names: tuple[str, ...], ranks: Ranks, payload: Payload) -> None:
        push = Push(names, self.unless_all(ranks), payload.size, "")
        staying = setup_edits.with_push(Setup(pushes=tuple(self._unsent)), push).pushes[:-1]
        self._unsent = {each: self._unsent[each] for each in staying}
        room = MAX_PUSHES_BYTES - self._size - sum(map(len, self._unsent.values()))
        self._unsent[push] = bytes(payload) if payload.size <= min(MAX_PUSH_BYTES, room) else b""
        if self._link.has_setup:
            with self._link.connected() as connection:
                self.send_pushes(connection)

    def note_cell(self, connection: HubConnection, code: str, ranks: Ranks) -> None:
        setup = self.send_pushes(connection)
        cell = SetupCell(code, self.unless_all(ranks), self._cell_id, os.getpid(), setup.pushes)
        self.store(connection, setup_edits.with_cell(setup, cell))

    def send_pushes(self, connection: HubConnection) -> Setup:
        """Returns all that is on record."""
        setup = connection.call(GetSetup(), SetSetup).setup
        self._link.has_setup = True
        if not self._unsent:
            return setup
        for push, payload in self._unsent.items():
            digest = hashlib.sha256(payload).hexdigest()[:32] if payload else ""
            for offset in () if digest in setup.payloads else range(0, len(payload), _PART_BYTES):
                with connection.exchange() as exchange:
                    exchange.send(
                        StorePayload(digest, offset), payload[offset : offset + _PART_BYTES]
                    )
                    exchange.receive()
            setup = setup_edits.with_push(setup, replace(push, digest=digest))
        self.store(connection, setup)
        self._unsent = {}
        return setup

    def store(self, connection: HubConnection, setup: Setup) -> None:
        connection.call(SetSetup(setup), Done)
        self._cell_ids = {cell.id for cell in setup.cells if cell.id}
        self._size = sum(setup.payloads.values())
