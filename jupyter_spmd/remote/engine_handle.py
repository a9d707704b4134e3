"""The agent's hold on one engine: its sockets, its output pipe and its pid."""

from __future__ import annotations

import asyncio
import codecs
import os
import signal
from collections.abc import Callable
from dataclasses import replace

from ..protocol.codec import Frame
from ..protocol.events import Died, Event, Finished, Text
from ..protocol.messages import Answer, Interrupt, ReadChunk, Task
from .channel import AsyncChannel, EngineReady, Locate, Location, Published
from .processes import send_signal

_PIPE_BYTES = 2**20  # no pipe holds more, so one read empties it
_LOCATE_TIMEOUT_S = 1.0


class EngineHandle:
    def __init__(
        self, rank: int, emit: Callable[[int, Event], None], relay: Callable[[Frame], None]
    ) -> None:
        self.rank = rank
        self.pid: int | None = None  # None before it is ready and after it has died
        self.task = 0  # the latest, which also owns whatever is printed after its end
        self.busy = False
        self._emit, self._relay = emit, relay
        self._loop = asyncio.get_running_loop()
        self.ready = asyncio.Event()
        self._tasks = AsyncChannel(self._on_frame)
        self._side = AsyncChannel(self._on_frame)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._located = asyncio.Event()
        self._location = ""

    async def open(self) -> list[int]:
        """Returns the engine's ends. fds 1 and 2 share a pipe, which keeps their order."""
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)
        self.resume_reading()
        return [writer, (await self._tasks.open()).detach(), (await self._side.open()).detach()]

    def start(self, task: Task) -> None:
        self._read_output()
        if self.pid is not None:  # otherwise the hub is about to learn that it died
            self.task, self.busy = task.task, True
            self._tasks.send(task)

    def interrupt(self, task: int | None) -> None:
        if self.pid is not None and self.busy and task in (None, self.task):
            self._tasks.send(Interrupt(task))
            send_signal(self.pid, signal.SIGINT)  # not its group, or DataLoader workers die

    def answer(self, answer: Answer) -> None:
        self._tasks.send(answer)

    def read_chunk(self, request: ReadChunk, number: int) -> None:
        self._side.send(request, number)

    async def locate(self) -> str:
        if not self.busy:
            return ""
        self._located.clear()
        self._side.send(Locate())
        try:
            await asyncio.wait_for(self._located.wait(), _LOCATE_TIMEOUT_S)
        except asyncio.TimeoutError:
            return "not answering; probably in C code that holds the GIL"
        return self._location

    def died(self, cause: str) -> None:
        self._read_output()
        self.pid, self.busy = None, False
        self._emit(self.rank, Died(cause, task=self.task))

    def stop(self) -> None:
        self._tasks.close()  # an idle engine exits cleanly at this
        if self.pid is not None and self.busy:
            send_signal(self.pid, signal.SIGTERM)

    def pause_reading(self) -> None:
        self._loop.remove_reader(self._output)

    def resume_reading(self) -> None:
        self._loop.add_reader(self._output, self._read_output)

    def _read_output(self) -> None:
        try:
            data = os.read(self._output, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self.pause_reading()
        elif text := self._decoder.decode(data):
            self._emit(self.rank, Text(text, task=self.task))

    def _on_frame(self, frame: Frame) -> None:
        match message := frame.message:
            case EngineReady():
                self.pid = message.pid
                self.ready.set()
            case Location():
                self._location = message.text
                self._located.set()
            case Event():
                self._read_output()  # all that was printed before the event is in the pipe
                if isinstance(message, Finished):
                    self.busy = False
                else:
                    self._side.send(Published())
                self._emit(self.rank, replace(message, task=self.task))
            case _:
                self._relay(frame)
