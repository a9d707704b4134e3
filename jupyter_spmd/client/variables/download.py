"""Reading what ranks have packed: large payloads directly, and the rest through the hub."""

from __future__ import annotations

import contextlib
import io
import json
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import islice
from typing import Any

from ...protocol.codec import from_fields
from ...protocol.messages import Chunk, ReadChunk
from ...protocol.transfers import OFFSET, Endpoint
from ...transfer.direct import DirectConnection
from ..connection.direct import DirectConnector
from ..connection.requests import HubConnection
from .steps import CHUNK_BYTES, CHUNKS_IN_FLIGHT

_REQUESTS_IN_FLIGHT = 512


def sources(
    connection: HubConnection,
    connector: DirectConnector,
    task: int,
    sizes: Mapping[int, int],
    advance: Callable[[int], None],
) -> Generator[tuple[int, Source]]:
    """Each rank's in turn, which has to be read before the next."""
    small = {rank: range(size) for rank, size in sizes.items() if not connector.is_worth_it(size)}
    chunks = _chunks(connection, task, small)
    for rank, size in sizes.items():
        with (
            Source(islice(chunks, math.ceil(size / CHUNK_BYTES)), advance)
            if rank in small
            else _DirectSource(connection, connector, ReadChunk(rank, task, 0, 0), size, advance)
        ) as source:
            yield rank, source


def _chunks(connection: HubConnection, task: int, spans: Mapping[int, range]) -> Iterator[bytes]:
    wanted = [
        ReadChunk(rank, task, start, min(CHUNK_BYTES, span.stop - start))
        for rank, span in spans.items()
        for start in span[::CHUNK_BYTES]
    ]
    unasked, room = deque(wanted), CHUNKS_IN_FLIGHT * CHUNK_BYTES
    early: dict[tuple[int, int], bytes] = {}
    with connection.exchange() as exchange:
        for index, request in enumerate(wanted):
            most = index + _REQUESTS_IN_FLIGHT
            while unasked and unasked[0].size <= room and len(wanted) - len(unasked) < most:
                room -= unasked[0].size
                exchange.send(unasked.popleft())
            while (request.rank, request.start) not in early:
                chunk, _, data = exchange.receive()
                assert isinstance(chunk, Chunk)
                early[chunk.rank, chunk.start] = data
            room += request.size
            yield early.pop((request.rank, request.start))


class Source(io.RawIOBase):
    """One rank's payload as a file, which fetches chunks as they are read."""

    def __init__(self, chunks: Iterator[bytes], advance: Callable[[int], None]) -> None:
        self._chunks, self._advance, self._rest = chunks, advance, memoryview(b"")
        self.failure: Exception | None = None  # of the link, and so not the value's fault

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._read(buffer)
        except Exception as error:
            self.failure = error
            raise
        self._advance(count)
        return count

    def _read(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


class _DirectSource(Source):
    """Opens a broken connection again. If that brings nothing, the rest comes through the hub."""

    def __init__(
        self,
        connection: HubConnection,
        connector: DirectConnector,
        for_endpoint: ReadChunk,
        size: int,
        advance: Callable[[int], None],
    ) -> None:
        super().__init__(iter(()), advance)
        self._connection, self._connector, self._for_endpoint = connection, connector, for_endpoint
        self._unread = range(size)
        self._direct: DirectConnection | None = None
        self._unread_at_opening: range | None = None
        self._has_given_up = False

    def _read(self, buffer: Any) -> int:
        while self._unread and not self._has_given_up:
            if not (self._unread != self._unread_at_opening or self._direct):
                rank, task = self._for_endpoint.rank, self._for_endpoint.task
                self._chunks = _chunks(self._connection, task, {rank: self._unread})
                self._has_given_up = True
                break
            try:
                self._direct = self._direct or self._open()
                count = self._direct.readinto(memoryview(buffer)[: len(self._unread)])
            except OSError:
                self._close_direct()
                continue
            self._unread = self._unread[count:]
            return count
        return super()._read(buffer)

    def _open(self) -> DirectConnection:
        self._unread_at_opening = self._unread
        with self._connection.exchange() as exchange:
            exchange.send(self._for_endpoint)
            described = exchange.receive().payload
        if not (described and self._connector.is_possible):
            raise ConnectionError("there is no way in")
        self._direct = self._connector.enter(
            from_fields(Endpoint, json.loads(described)), self._connection
        )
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
