"""Reading what ranks have packed: a small payload in one message, and a large one directly."""

from __future__ import annotations

import contextlib
import io
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from ...protocol.transfers import OFFSET, PayloadOffered, ReadPayload
from ...transfer.direct import DirectConnection
from ..connection.requests import HubConnection
from .direct import MESSAGE_TIMEOUT_S, retrying
from .steps import Steps

_BYTES_IN_FLIGHT = 8 * 2**20  # so that no reply or interrupt ever waits behind more than this
_REQUESTS_IN_FLIGHT = 512


def sources(steps: Steps, task: int, sizes: Mapping[int, int]) -> Generator[tuple[int, Any]]:
    """Each rank's payload as a file, which has to be read before the next."""
    small = {rank: size for rank, size in sizes.items() if size <= steps.connector.message_bytes}
    for rank, data in _messages(steps.connection, task, small):
        steps.progress.advance(len(data))
        yield rank, io.BytesIO(data)
    for rank in sorted(sizes.keys() - small.keys()):
        with DirectSource(steps, ReadPayload(rank, task, directly=True), sizes[rank]) as source:
            yield rank, source


def _messages(
    connection: HubConnection, task: int, sizes: Mapping[int, int]
) -> Iterator[tuple[int, bytes]]:
    unasked, asked = deque(sizes), dict[int, int]()
    with connection.exchange() as exchange:
        while unasked or asked:
            is_full = len(asked) == _REQUESTS_IN_FLIGHT or not unasked
            if not is_full and sum(asked.values()) + sizes[unasked[0]] <= _BYTES_IN_FLIGHT:
                exchange.send(ReadPayload(rank := unasked.popleft(), task))
                asked[rank] = sizes[rank]
                continue
            offered, _, data = exchange.receive(MESSAGE_TIMEOUT_S)
            assert isinstance(offered, PayloadOffered)
            del asked[offered.rank]
            yield offered.rank, data


class DirectSource(io.RawIOBase):
    """Owns the connection to one rank, and opens it again if it breaks. User's thread only."""

    def __init__(self, steps: Steps, request: ReadPayload, size: int) -> None:
        self._connection, self._connector = steps.connection, steps.connector
        self._request, self._unread, self._advance = request, range(size), steps.progress.advance
        self._direct: DirectConnection | None = None
        self.failure: Exception | None = None  # of the link, and so not the value's fault

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return retrying(lambda: self._read(buffer), self._connection) if self._unread else 0
        except Exception as error:
            self.failure = error
            raise

    def _read(self, buffer: Any) -> int:
        try:
            direct = self._direct or self._open()
            count = direct.readinto(memoryview(buffer)[: len(self._unread)])
        except OSError:
            self._close_direct()
            raise
        self._unread = self._unread[count:]
        self._advance(count)
        return count

    def _open(self) -> DirectConnection:
        endpoint = self._connection.call(self._request, PayloadOffered).endpoint
        assert endpoint is not None
        self._direct = self._connector.enter(endpoint, self._request.rank, self._connection)
        self._direct.write(OFFSET.pack(self._unread.start))
        return self._direct

    def _close_direct(self) -> None:
        if direct := self._direct:
            self._direct = None
            with direct, contextlib.suppress(OSError):
                if not self._unread:
                    direct.write(b".")  # the rank may let go of it

    def close(self) -> None:
        self._close_direct()
        super().close()
