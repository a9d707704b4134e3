"""Getting a parcel to the ranks, and having them unpack it."""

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
from ...protocol.transfers import OFFSET, OpenPush, PushChunk, PushOpened, Step, Transfer
from ...transfer.direct import Lane, Listener
from ...transfer.serialization import Parcel
from ..connection.job_link import Attachment
from ..ui.frontend import View
from ..ui.progress import Meter
from .steps import CHUNK_BYTES, CHUNKS_IN_FLIGHT, Steps

_NODES_AT_FULL_CHUNKS = 32  # the hub holds a copy of what is in flight for each node


class Upload:
    def __init__(
        self, attachment: Attachment, steps: Steps, parcel: Parcel, ranks: Ranks, meter: Meter
    ) -> None:
        self._dialler, self._nodes = attachment.dialler, len(attachment.nodes)
        self._steps, self._parcel, self._ranks, self._meter = steps, parcel, ranks, meter
        self._length = CHUNK_BYTES // math.ceil(self._nodes / _NODES_AT_FULL_CHUNKS)

    def unpack(self) -> Transcript:
        steps, size = self._steps, self._parcel.size
        if size <= self._length:
            return self._at_once()
        steps.check(steps.run(self._ranks, Transfer(Step.CHECK)))
        self._meter.begin(f"Pushing {steps.quoted}", size)
        by_lane = self._dialler.is_worth_it(size)
        if by_lane and self._dialler.is_nearby:
            return self._to_each_rank()
        if not (by_lane and self._to_the_nodes()):
            self._in_chunks()
        return steps.run(self._ranks, Transfer(Step.UNPACK))

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except SpmdError as refusal:
            raise SpmdError(f"{self._steps.quoted} was not pushed. {refusal}") from None

    def _chunk(self, start: int) -> tuple[PushChunk, bytes]:
        parcel = self._parcel
        return PushChunk(self._ranks, start, parcel.size), parcel.read(start, self._length)

    def _at_once(self) -> Transcript:
        """The task follows the chunk on its way, so it need not wait a round trip for it."""
        with self._steps.connection.exchange() as exchange:
            exchange.send(*self._chunk(0))
            unpacked = self._steps.run(self._ranks, Transfer(Step.UNPACK))
            if unpacked.ended:
                with self._refusals():
                    exchange.receive()
        return unpacked

    def _in_chunks(self) -> None:
        starts = range(0, self._parcel.size, self._length)
        unsent = iter(starts)
        self._meter.begin(f"Pushing {self._steps.quoted}", self._parcel.size)
        with self._steps.connection.exchange() as exchange:
            for awaited in starts:
                for start in islice(unsent, 1 if awaited else CHUNKS_IN_FLIGHT):
                    exchange.send(*self._chunk(start))
                with self._refusals():
                    exchange.receive()
                self._meter.advance(min(self._length, self._parcel.size - awaited))

    def _open(self, name: str) -> PushOpened:
        request = OpenPush(self._ranks, self._parcel.size, name, self._dialler.identity)
        with self._refusals():
            return self._steps.connection.call(request, PushOpened)

    def _to_each_rank(self) -> Transcript:
        """They read it from here, so no copy lies in between."""
        self._open("")
        progress = _Progress(self._meter, len(self._ranks))

        def serve(lane: Lane) -> None:
            for piece in self._parcel.pieces(0):
                progress.sent.put(lane.write(piece))

        with contextlib.closing(Listener(serve)) as listener:
            return self._steps.run(self._ranks, Transfer(Step.UNPACK, door=listener.door), progress)

    def _to_the_nodes(self) -> bool:
        """To one, which passes it on. A lane that breaks is opened again, while that helps."""
        name, before, shown = secrets.token_hex(8), -1, 0
        while self._dialler.is_possible and (opened := self._open(name)).stored > before:
            if not opened.doors:
                break
            before = position = opened.stored
            first, *onward = opened.doors
            with (
                contextlib.suppress(OSError),
                self._dialler.enter(first, self._steps.connection) as lane,
            ):
                orders = encode(PushOpened(tuple(onward), position))
                lane.write(OFFSET.pack(len(orders)) + orders)
                for piece in self._parcel.pieces(position):
                    position += lane.write(piece)
                    self._meter.advance(position - shown)
                    shown = position
                lane.take(1)  # every node has it
                return True
        return False


class _Progress(View):
    """Brings what the lanes' threads have sent to the thread that may show it."""

    def __init__(self, meter: Meter, ranks: int) -> None:
        self._meter, self._ranks = meter, ranks
        self.sent: queue.SimpleQueue[int] = queue.SimpleQueue()

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        self._meter.advance(sum(self.sent.get() for _ in range(self.sent.qsize())) // self._ranks)
