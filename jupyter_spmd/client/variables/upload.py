"""Getting a payload to the ranks, and having them unpack it."""

from __future__ import annotations

import contextlib
import math
import queue
import secrets
from collections.abc import Iterator
from itertools import islice

from ...output.transcript import Transcript
from ...protocol.codec import encode
from ...protocol.errors import SpmdError
from ...protocol.ranks import Ranks
from ...protocol.transfers import OFFSET, CheckIdle, OpenPush, PushChunk, PushOpened, Unpack
from ...transfer.direct import DirectConnection, Listener
from ...transfer.serialization import Payload
from ..connection.job_link import JobLink
from ..ui.frontend import View
from ..ui.progress import ProgressLine
from .steps import CHUNK_BYTES, CHUNKS_IN_FLIGHT, Steps

_NODES_AT_FULL_CHUNKS = 32  # the hub holds a copy of what is in flight for each node


class Upload:
    """The steps that bring one payload to the ranks. The user's thread calls it."""

    def __init__(
        self, link: JobLink, steps: Steps, payload: Payload, ranks: Ranks, progress: ProgressLine
    ) -> None:
        self._connector, self._nodes = link.connector, len(link.nodes)
        self._steps, self._payload, self._ranks, self._progress = steps, payload, ranks, progress
        self._length = CHUNK_BYTES // math.ceil(self._nodes / _NODES_AT_FULL_CHUNKS)

    def unpack(self) -> Transcript:
        steps, size = self._steps, self._payload.size
        if size <= self._length:
            return self._at_once()
        steps.check(steps.run(self._ranks, CheckIdle()))
        self._progress.begin(f"Pushing {steps.quoted}", size)
        directly = self._connector.is_worth_it(size)
        if directly and self._connector.is_nearby:
            return self._to_each_rank()
        if not (directly and self._to_the_nodes()):
            self._in_chunks()
        return steps.run(self._ranks, Unpack(self._steps.names))

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except SpmdError as refusal:
            raise SpmdError(f"{self._steps.quoted} was not pushed. {refusal}") from None

    def _chunk(self, start: int) -> tuple[PushChunk, bytes]:
        payload = self._payload
        return PushChunk(self._ranks, start, payload.size), payload.read(start, self._length)

    def _at_once(self) -> Transcript:
        """The task follows the chunk on its way, so it need not wait a round trip for it."""
        with self._steps.connection.exchange() as exchange:
            exchange.send(*self._chunk(0))
            unpacked = self._steps.run(self._ranks, Unpack(self._steps.names))
            if unpacked.ended:
                with self._refusals():
                    exchange.receive()
        return unpacked

    def _in_chunks(self) -> None:
        starts = range(0, self._payload.size, self._length)
        unsent = iter(starts)
        self._progress.begin(f"Pushing {self._steps.quoted}", self._payload.size)
        with self._steps.connection.exchange() as exchange:
            for awaited in starts:
                for start in islice(unsent, 1 if awaited else CHUNKS_IN_FLIGHT):
                    exchange.send(*self._chunk(start))
                with self._refusals():
                    exchange.receive()
                self._progress.advance(min(self._length, self._payload.size - awaited))

    def _open(self, name: str) -> PushOpened:
        request = OpenPush(self._ranks, self._payload.size, name, self._connector.identity)
        with self._refusals():
            return self._steps.connection.call(request, PushOpened)

    def _to_each_rank(self) -> Transcript:
        """They read it from here, so no copy lies in between."""
        self._open("")
        progress = _Progress(self._progress, len(self._ranks))

        def serve(direct: DirectConnection) -> None:
            for piece in self._payload.pieces(0):
                progress.sent.put(direct.write(piece))

        with contextlib.closing(Listener(serve)) as listener:
            return self._steps.run(
                self._ranks, Unpack(self._steps.names, listener.endpoint), progress
            )

    def _to_the_nodes(self) -> bool:
        """Send it to one node, which passes it on. Reconnect for as long as that makes progress."""
        name, before, shown = secrets.token_hex(8), -1, 0
        while self._connector.is_possible and (opened := self._open(name)).stored > before:
            if not opened.endpoints:
                break
            before = position = opened.stored
            first, *onward = opened.endpoints
            with (
                contextlib.suppress(OSError),
                self._connector.enter(first, self._steps.connection) as direct,
            ):
                orders = encode(PushOpened(tuple(onward), position))
                direct.write(OFFSET.pack(len(orders)) + orders)
                for piece in self._payload.pieces(position):
                    position += direct.write(piece)
                    self._progress.advance(position - shown)
                    shown = position
                direct.take(1)  # every node has it
                return True
        return False


class _Progress(View):
    """Brings what the direct connections' threads have sent to the thread that may show it."""

    def __init__(self, progress: ProgressLine, ranks: int) -> None:
        self._progress, self._ranks = progress, ranks
        self.sent: queue.SimpleQueue[int] = queue.SimpleQueue()

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        self._progress.advance(
            sum(self.sent.get() for _ in range(self.sent.qsize())) // self._ranks
        )
