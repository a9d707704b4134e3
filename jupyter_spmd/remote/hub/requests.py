"""Handing a notebook's or a terminal's request to its handler, if the caller may make it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...protocol.codec import OLDER_JOB, Message, UnknownType, decode, encode
from ...protocol.errors import EarlierFailure, SpmdError
from ...protocol.messages import Refused
from ..common.async_tools import Spawn

_log = logging.getLogger(__name__)


class Caller(NamedTuple):
    """Who has made a request, and what came with it."""

    peer: bytes
    number: int
    payload: bytes
    send: Callable[[bytes, bytes], bool]

    def reply(self, message: Message, payload: bytes = b"") -> bool:
        return self.send(self.peer, encode(message, self.number, payload))


Reply = Message | None
Check = Callable[[Caller], None]  # raises `SpmdError` if the request is not allowed now


class Handler(NamedTuple):
    """`handle` returns the reply, if there is one and it has not sent that itself."""

    handle: Callable[[Any, Caller], Reply | Awaitable[Reply]]
    checks: tuple[Check, ...] = ()


class Dispatcher:
    """Whatever goes wrong with a request becomes a refusal, and never costs the allocation."""

    def __init__(
        self,
        handlers: Mapping[type[Message], Handler],
        send: Callable[[bytes, bytes], bool],
        spawn: Spawn,
        log: Path,
    ) -> None:
        self._handlers, self._send, self._spawn, self._log = handlers, send, spawn, log

    def dispatch(self, peer: bytes, data: bytes) -> None:
        caller = Caller(peer, 0, b"", self._send)
        try:
            request, number, payload = decode(data)
            caller = Caller(peer, number, payload, self._send)
            handler = self._handler_of(type(request))
            for check in handler.checks:
                check(caller)
            if isinstance(reply := handler.handle(request, caller), Message):
                caller.reply(reply)
            elif reply:
                self.finish(caller, reply)
        except Exception as error:  # noqa: BLE001 - one bad message must not end the hub
            if isinstance(error, UnknownType):
                caller = caller._replace(number=error.number)
            caller.reply(self._refusal(error))

    def finish(self, caller: Caller, work: Awaitable[Reply]) -> None:
        """Do the rest of a request in the background."""

        async def finish() -> None:
            try:
                reply = await work
            except Exception as error:  # noqa: BLE001 - it would end the hub
                reply = self._refusal(error)
            if reply:
                caller.reply(reply)

        self._spawn(finish())

    def _handler_of(self, kind: type) -> Handler:
        for base in kind.__mro__:
            if base in self._handlers:
                return self._handlers[base]
        raise SpmdError(OLDER_JOB.format(kind.__name__))

    def _refusal(self, error: Exception) -> Refused:
        if isinstance(error, EarlierFailure):
            return Refused(str(error), failed_task=error.task)
        if isinstance(error, SpmdError):
            return Refused(str(error), error.code)
        _log.error("a request failed", exc_info=error)
        return Refused(f"The hub failed with {error!r}. See {self._log}.")
