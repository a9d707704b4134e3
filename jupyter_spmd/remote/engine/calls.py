"""A rank's side of calls: the procedures that it knows, and the payloads that go with them."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any, TypeVar

from ...protocol.codec import OLDER_JOB, Message, from_fields, to_json
from ...protocol.errors import SpmdError
from ...protocol.messages import Refused
from ...protocol.transfers import OFFSET, Endpoint, Identity, PayloadOffered, ReadPayload
from ...protocol.work import Call, Procedure
from ...transfer.direct import DirectConnection, Listener, enter_nearby
from ...transfer.serialization import Payload
from ..common import network
from ..messages.agents import Task

AnyProcedure = TypeVar("AnyProcedure", bound=Procedure[Any])


class Procedures:
    """The handlers of calls, by name. Only the main thread uses it."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[type[Procedure[Any]], Callable[[Any], object]]] = {}

    def register(self, kind: type[AnyProcedure], handler: Callable[[AnyProcedure], object]) -> None:
        self._known[kind.__name__] = kind, handler

    def read(self, call: Call) -> Procedure[Any]:
        if call.procedure not in self._known:
            raise SpmdError(OLDER_JOB.format(call.procedure))
        return from_fields(self._known[call.procedure][0], call.arguments)

    def perform(self, procedure: Procedure[Any]) -> str:
        result = self._known[type(procedure).__name__][1](procedure)
        return "" if result is None else to_json(result)


class Payloads:
    """The bytes that came ahead of the current call, and those that it leaves to be read.

    The main thread offers them. The side thread, or a direct connection's, sends them on.
    """

    def __init__(self) -> None:
        self._task, self._pushed = 0, ""
        self._offered: dict[int, Payload] = {}  # by task, and only the latest's
        self._identity: Identity | None = None
        self._listener: Listener | None = None

    def begin_task(self, task: Task) -> None:
        self.withdraw()
        self._task, self._pushed = task.task, task.pushed

    def withdraw(self) -> None:
        """An offer shares its tensors' memory, so it must not outlast the next change to them."""
        self._close_endpoint()
        self._offered.clear()

    def incoming(self, endpoint: Endpoint | None) -> io.BufferedReader:
        return io.BufferedReader(enter_nearby(endpoint) if endpoint else io.FileIO(self._pushed))

    def offer(self, payload: Payload, identity: Identity | None) -> int:
        self._offered[self._task], self._identity = payload, identity
        return payload.size

    def read(self, request: ReadPayload) -> tuple[Message, bytes]:
        if (payload := self._offered.get(task := request.task)) is None:
            return Refused(f"Rank {request.rank} has run other work since. Pull again."), b""
        self._close_endpoint()
        if not request.directly:
            self._offered.pop(task, None)
            return PayloadOffered(request.rank), bytes(payload)
        serve = functools.partial(self._send, task, payload)
        self._listener = listener = Listener(serve, self._identity, network.own_addresses)
        return PayloadOffered(request.rank, listener.endpoint), b""

    def _send(self, task: int, payload: Payload, direct: DirectConnection) -> None:
        direct.writelines(payload.pieces(*OFFSET.unpack(direct.take(OFFSET.size))))
        direct.take(1)  # until then, the end of it may yet be lost on the way
        self._offered.pop(task, None)
        self._close_endpoint()

    def _close_endpoint(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()
