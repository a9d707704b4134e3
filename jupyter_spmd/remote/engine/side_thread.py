"""Answering what must be answered while the user's code runs."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ...protocol.codec import Message
from ...protocol.completion import Lookup
from ...protocol.messages import Answer, Halt, Interrupt, Refused
from ...protocol.transfers import ReadPayload
from ..common.socketpair import Channel
from ..messages.agents import Task
from ..messages.loops import AtStep, StepAction
from ..messages.node import Published
from ..messages.recovery import Arm, CloseConnections, Probe, ProbeResult
from ..messages.snapshots import Grant
from .calls import Payloads
from .completion.server import Answerer
from .debugger.entry_points import Stops
from .keeping.keeper import Keeper
from .recovery.interface import NoRecovery
from .runtime.moments import Moments
from .runtime.prompts import Prompts
from .runtime.stdio import StandardStreams
from .visits.visits import Visits


@dataclass
class SideThread:
    """The only reader of the side socket. It owns nothing, and passes each request to a part."""

    rank: int
    channel: Channel
    published: threading.Semaphore
    running_task: Callable[[], int | None]
    probe: Callable[[Probe], ProbeResult]
    recovery: Callable[[], NoRecovery]
    moments: Moments
    keeper: Keeper
    visits: Visits
    prompts: Prompts
    stops: Stops
    payloads: Payloads
    answerer: Answerer
    streams: StandardStreams

    def start(self) -> None:
        threading.Thread(target=self._serve, name="spmd-side", daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):  # the agent has gone
            while True:
                message, number, _ = self.channel.receive()
                try:
                    self._answer(message, number)
                except ConnectionError:
                    raise
                except Exception as error:  # noqa: BLE001 - or no pull would ever work again
                    if isinstance(message, Probe):
                        self.channel.send(ProbeResult(self.rank), number)
                    elif isinstance(message, ReadPayload):
                        self.channel.send(Refused(f"Rank {self.rank}: {error!r}"), number)
                    os.write(2, f"Warning: a request to this rank failed: {error!r}\n".encode())

    def _answer(self, message: Message, number: int) -> None:
        match message:
            case Published():
                self.published.release()
            case Probe():
                if isinstance(message, Arm):
                    self.recovery().arm(message)
                self.channel.send(self.probe(message), number)
                self.streams.flush_replacements()
            case AtStep() if message.task == self.running_task():
                self.moments.obey(message)
                if message.action in (StepAction.GO_ON, StepAction.STOP):
                    self.visits.end_pause()
            case Grant():
                self.keeper.note(message)
            case Task():
                self.visits.start(message)
            case Interrupt():
                self.visits.interrupt(message.task)
            case Answer():
                self.prompts.deliver(message)
            case Halt() if self.running_task():
                self.stops.halt(message.abandon)
            case CloseConnections():
                self.recovery().unblock(message.latest_task, message.scope)
            case ReadPayload():
                reply, data = self.payloads.read(message)
                self.channel.send(reply, number, data)
            case Lookup():
                self.answerer.start(message.question, number)
