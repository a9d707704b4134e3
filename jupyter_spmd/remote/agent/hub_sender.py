"""What an agent sends to the hub: events in batches, and no faster than the hub takes them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from ...output.agreement import Output
from ...output.batching import Batch
from ...protocol.codec import Frame, Message, encode
from ...protocol.events import Event, Finished
from ..common.zmq_socket import ZmqSocket
from ..messages.agents import Credit, FromRanks
from ..messages.recovery import Inspection, ProbeResults, RankCounters, Report
from ..messages.recovery_grouped import GroupedResults, Reports
from .engine_handle import EngineHandle

_BATCH_S = 0.03
_CREDIT_BYTES = 2**17
_CREDITS = 2


class HubSender:
    """Owns the events that wait to be merged, and the credit to send them. On the agent's loop."""

    def __init__(
        self,
        socket: ZmqSocket,
        engines: Callable[[], Iterable[EngineHandle]],
        stopping: asyncio.Event,
    ) -> None:
        self._socket, self._engines, self._stopping = socket, engines, stopping
        self._incarnation = 0  # of the engines whose events and reports are waiting
        self._batch = Batch()
        self._all_counters: dict[int, RankCounters] = {}
        self._inspections: dict[int, Inspection] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._uncredited_bytes = 0
        self._credits = _CREDITS
        self.connected = False

    def send(self, message: Message, number: int = 0, payload: bytes = b"") -> int:
        if isinstance(message, ProbeResults):
            message = GroupedResults.of(message)
        frame = encode(message, number, payload)
        if self.connected:
            self._socket.send([frame])
        return len(frame)

    def _collect_for(self, incarnation: int) -> None:
        if incarnation != self._incarnation:
            self.flush()
            self._incarnation = incarnation

    def _send_collected(self, message: Message) -> int:
        return self.send(FromRanks(self._incarnation), 0, encode(message))

    def relay(self, incarnation: int, frame: Frame) -> None:
        self._collect_for(incarnation)
        match message := frame.message:
            case Report():  # reports and inspections are sent with the rank's finish
                self._all_counters[message.rank] = message.counters
            case Inspection():
                self._inspections[message.rank] = message
            case _:
                self.send(*frame)

    def add(self, incarnation: int, rank: int, event: Event) -> None:
        if self._stopping.is_set():  # the job is ending, which is not the ranks' fault
            return
        self._collect_for(incarnation)
        self._batch.add(rank, event)
        # Waiting lets the other ranks say the same, which is pointless once all have finished.
        can_wait = isinstance(event, Output) or (
            isinstance(event, Finished) and any(engine.busy for engine in self._engines())
        )
        if not can_wait or self._batch.characters > _CREDIT_BYTES:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._all_counters or self._inspections:
            self._send_collected(Reports.of(self._all_counters, self._inspections))
            self._all_counters, self._inspections = {}, {}
        printed = self._batch.characters  # more than is sent, if ranks agree
        self._uncredited_bytes += max(printed, sum(map(self._send_collected, self._batch.take())))
        if self._uncredited_bytes > _CREDIT_BYTES:
            self._uncredited_bytes = 0
            self._credits -= 1
            self.send(Credit())
            if self._credits <= 0:  # full pipes now slow the ranks, as a terminal would
                for engine in self._engines():
                    engine.pause_reading()

    def credit(self) -> None:
        self._credits += 1
        if self._credits == 1:
            for engine in self._engines():
                engine.resume_reading()
