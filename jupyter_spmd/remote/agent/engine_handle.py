"""The agent's hold on one engine: its sockets, its output pipe and its pid."""

from __future__ import annotations

import asyncio
import codecs
import os
import select
import signal
from collections.abc import Callable
from dataclasses import replace

from ...protocol.codec import Frame, Message
from ...protocol.events import Died, Event, Finished, Text
from ...protocol.messages import Interrupt
from ..common.async_tools import wait_at_most
from ..common.file_limit import allow_open_files
from ..common.processes import send_signal
from ..common.socketpair import AsyncChannel
from ..common.stacks import DUMP_SIGNAL, Stack, describe_place
from ..messages.agents import Task
from ..messages.node import EngineReady, Published
from ..messages.recovery import Probe, ProbeResult
from ..messages.snapshots import Grant

_PIPE_BYTES = 2**20  # no pipe holds more, so one read empties it
_GATHER_S = 0.005  # between reads, or a rank would wake its agent for each line
_PIPEFUL = 2**15  # a rank that has written this much may be waiting for room
_SPARE_FILES = 512
_PROBE_TIMEOUT_S = 1.0
_DUMP_S = 0.1
_NOT_ANSWERING = "not answering: probably in C code that holds the GIL"


class EngineHandle:
    """Owns one engine's descriptors, and knows which task it runs. On the agent's loop."""

    def __init__(
        self,
        rank: int,
        emit: Callable[[int, Event], None],
        relay: Callable[[Frame], None],
        on_ready: Callable[[], None],
    ) -> None:
        self.rank = rank
        self.pid: int | None = None  # None before it is ready and after it has died
        self.task = 0  # the latest, which also owns whatever is printed after its end
        self.busy = False
        self._ending_signal = signal.SIGTERM
        self._emit, self._relay, self._on_ready = emit, relay, on_ready
        self._loop = asyncio.get_running_loop()
        self._tasks = AsyncChannel(self._on_frame)
        self._side = AsyncChannel(self._on_frame)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._gathering: asyncio.TimerHandle | None = None
        self._last_place, self._seen_at = "", 0.0
        self._probing = asyncio.Lock()
        self._answered = asyncio.Event()
        self._result: ProbeResult | None = ProbeResult(rank)  # None while a probe is unanswered

    async def open(self) -> list[int]:
        """Returns the engine's ends. fds 1 and 2 share a pipe, which keeps their order."""
        self._output, writer = os.pipe()
        # A new descriptor gets the lowest free number, so it estimates how many are open.
        allow_open_files(writer + _SPARE_FILES)
        self._stacks, stack_writer = os.pipe()
        for fd in (self._output, self._stacks, stack_writer):
            os.set_blocking(fd, False)
        self._unread = select.poll()
        self._unread.register(self._output, select.POLLIN)
        self.resume_reading()
        tasks, side = await self._tasks.open(), await self._side.open()
        return [writer, tasks.detach(), side.detach(), stack_writer]

    def close(self) -> None:
        """Once the engine has exited."""
        self.pause_reading()
        self._side.close()
        os.close(self._output)
        os.close(self._stacks)

    def start(self, task: Task) -> None:
        self._read_output()
        if task.is_visit:
            self._side.send(task)
        elif self.pid is not None:  # otherwise the hub is about to learn that it died
            self.task, self.busy, self._last_place = task.task, True, ""
            self._tasks.send(task)

    def interrupt(self, task: int | None) -> None:
        if self.pid is not None and self.busy and task in (None, self.task):
            self._tasks.send(Interrupt(task))
            send_signal(self.pid, signal.SIGINT)  # not its group, or DataLoader workers die
        elif self.pid is not None:
            self._side.send(Interrupt(task))  # which may be a visit

    def send_to_side_thread(self, request: Message, number: int = 0) -> None:
        self._side.send(request, number)

    def note_grant(self, grant: Grant) -> None:
        """A rank that is keeping outlasts SIGTERM."""
        self._ending_signal = signal.SIGHUP if grant.names else signal.SIGTERM
        self._side.send(grant)

    async def probe_if_alive(self, probe: Probe) -> ProbeResult | None:
        return await self.probe(probe) if self.pid else None

    async def probe(self, probe: Probe) -> ProbeResult:
        async with self._probing:
            if self._result:  # otherwise probes would pile up
                self._result = None
                self._side.send(probe)
                await wait_at_most(_PROBE_TIMEOUT_S, self._answered, lambda: self._result)
            return self._result or await self._probe_from_outside(probe)

    async def _probe_from_outside(self, probe: Probe) -> ProbeResult:
        stack = Stack(())
        if probe.in_detail and self.pid is not None:
            send_signal(self.pid, DUMP_SIGNAL)
            await asyncio.sleep(_DUMP_S)  # a dump has no end mark
            stack = stack if self.pid is None else self._read_dump()
        lines = (*stack.lines(), _NOT_ANSWERING)
        return ProbeResult(self.rank, call=stack.call, line=stack.line, stack=lines)

    def _read_dump(self) -> Stack:
        try:
            return Stack.of_dump(os.read(self._stacks, _PIPE_BYTES).decode(errors="replace"))
        except BlockingIOError:
            return Stack(())

    def died(self, cause: str, code: int | None = None) -> None:
        self._emit(self.rank, self._note_death(cause))

    def _note_death(self, cause: str) -> Died:
        self._read_output()
        # SIGKILL leaves no dump.
        age = f"{self._loop.time() - self._seen_at:.1f} s earlier"
        seen = f"last seen {self._last_place}, {age}; it may have moved on since"
        stack = self._read_dump().lines() or ((seen,) if self.busy and self._last_place else ())
        self.pid, self.busy = None, False
        return Died(cause, stack, task=self.task)

    def stop(self) -> None:
        self._tasks.close()  # an idle engine exits cleanly at this
        if self.pid is not None and self.busy:
            send_signal(self.pid, self._ending_signal)
        self.pid, self.busy = None, False

    def pause_reading(self) -> None:
        self._loop.remove_reader(self._output)
        if self._gathering:
            self._gathering.cancel()

    def resume_reading(self) -> None:
        self._loop.add_reader(self._output, self._on_output)

    def _on_output(self) -> None:
        if 0 < len(data := self._read_pipe()) < _PIPEFUL:
            self.pause_reading()
            self._gathering = self._loop.call_later(_GATHER_S, self.resume_reading)
        self._pass_on(data)  # last, as it may pause for longer

    def _read_output(self) -> None:
        self._pass_on(self._read_pipe())

    def _read_pipe(self) -> bytes:
        if not self._unread.poll(0):
            return b""
        if not (data := os.read(self._output, _PIPE_BYTES)):
            self.pause_reading()
        return data

    def _pass_on(self, data: bytes) -> None:
        if data and (text := self._decoder.decode(data)):
            self._emit(self.rank, Text(text, task=self.task))

    def _on_frame(self, frame: Frame) -> None:
        match message := frame.message:
            case EngineReady():
                self.pid = message.pid
                self._on_ready()
            case ProbeResult():
                self._result = message
                self._last_place = describe_place(message.call, message.line)
                self._seen_at = self._loop.time()
                self._answered.set()
            case Event():
                self._read_output()  # all that was printed before the event is in the pipe
                if isinstance(message, Finished) and not message.task:  # a visit's name theirs
                    self.busy = False
                else:
                    self._side.send(Published())
                self._emit(self.rank, replace(message, task=message.task or self.task))
            case _:
                self._relay(frame)
