"""Getting a payload to the ranks, and having them unpack it."""

from __future__ import annotations

import contextlib
import queue
import secrets
from collections.abc import Iterator
from dataclasses import replace

from ...output.transcript import Transcript
from ...protocol.codec import encode
from ...protocol.errors import SpmdError
from ...protocol.ranks import Ranks
from ...protocol.transfers import OFFSET, CheckIdle, OpenPush, PushOpened, Unpack
from ...transfer.direct import DirectConnection, Listener
from ...transfer.serialization import Payload
from ..ui.frontend import View
from ..ui.progress import ProgressLine
from .direct import retrying
from .steps import Steps

_NODES_AT_FULL_SIZE = 8  # the hub holds a copy of a small push for each node


class Upload:
    """The steps that bring one payload to the ranks. The user's thread calls it."""

    def __init__(self, steps: Steps, payload: Payload, ranks: Ranks) -> None:
        self._steps, self._payload, self._ranks = steps, payload, ranks
        self._connector, self._progress = steps.connector, steps.progress
        self._open = OpenPush(ranks, payload.size, secrets.token_hex(8))
        self._sent = 0

    def unpack(self) -> Transcript:
        steps, size, connector = self._steps, self._payload.size, self._connector
        copies = max(1, len(connector.link.nodes) / _NODES_AT_FULL_SIZE)
        if size * copies <= connector.message_bytes:
            return self._at_once()
        steps.check(steps.run(self._ranks, CheckIdle()))
        self._progress.begin(f"Pushing {steps.quoted}", size)
        if connector.is_nearby:
            return self._to_each_rank()
        retrying(self._to_the_nodes, steps.connection, lambda: self._sent)
        return steps.run(self._ranks, Unpack(steps.names))

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except SpmdError as refusal:
            raise SpmdError(f"{self._steps.quoted} was not pushed. {refusal}") from None

    def _at_once(self) -> Transcript:
        """The task follows the bytes on their way, so it need not wait a round trip for them."""
        with self._steps.connection.exchange() as exchange:
            exchange.send(self._open, bytes(self._payload))
            unpacked = self._steps.run(self._ranks, Unpack(self._steps.names))
            if unpacked.ended:
                with self._refusals():
                    exchange.receive()
        return unpacked

    def _make_room(self) -> PushOpened:
        request = replace(self._open, identity=self._connector.identity)
        with self._refusals():
            return self._steps.connection.call(request, PushOpened)

    def _to_each_rank(self) -> Transcript:
        """They read it from here, so no copy lies in between."""
        self._make_room()
        progress = _Progress(self._progress, len(self._ranks))

        def serve(direct: DirectConnection) -> None:
            for piece in self._payload.pieces(0):
                progress.sent.put(direct.write(piece))

        with contextlib.closing(Listener(serve)) as listener:
            return self._steps.run(
                self._ranks, Unpack(self._steps.names, listener.endpoint), progress
            )

    def _to_the_nodes(self) -> None:
        """Send what they lack to the first node, which passes it on."""
        opened = self._make_room()
        (first, *onward), position = opened.endpoints, opened.stored
        with self._connector.enter(first, min(self._ranks), self._steps.connection) as direct:
            orders = encode(PushOpened(tuple(onward), position))
            direct.write(OFFSET.pack(len(orders)) + orders)
            for piece in self._payload.pieces(position):
                position += direct.write(piece)
                self._progress.advance(max(0, position - self._sent))
                self._sent = max(self._sent, position)
            direct.take(1)  # every node has it


class _Progress(View):
    """Brings what the direct connections' threads have sent to the thread that may show it."""

    def __init__(self, progress: ProgressLine, ranks: int) -> None:
        self._progress, self._ranks = progress, ranks
        self.sent: queue.SimpleQueue[int] = queue.SimpleQueue()

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        self._progress.advance(
            sum(self.sent.get() for _ in range(self.sent.qsize())) // self._ranks
        )
