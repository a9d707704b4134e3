"""Simulated engines, behind an agent's real handles. They run no code, but act out a few cells.

A cell's source is the name of one of `SimulatedEngine`'s plays, and then its numbers.
"""

import asyncio
import os
import random
import time
from functools import partial

from jupyter_spmd.protocol.codec import Frame
from jupyter_spmd.protocol.events import Failure, Finished, RankState, TaskKind, Text
from jupyter_spmd.protocol.messages import Interrupt
from jupyter_spmd.protocol.ranks import read_ranks
from jupyter_spmd.remote.agent.engine_handle import EngineHandle
from jupyter_spmd.remote.agent.engine_pool import EnginePool
from jupyter_spmd.remote.messages.agents import Task
from jupyter_spmd.remote.messages.node import Warm
from jupyter_spmd.remote.messages.recovery import (
    GroupCounters,
    Inspection,
    Probe,
    ProbeResult,
    RankCounters,
    Report,
)

FAILING_RANK = 3
LINES = 10


class SimulatedEngine:
    """It stands in for both of the handle's channels."""

    def __init__(self, handle, world):
        self._handle, self._rank, self._world = handle, handle.rank, world
        self._loop, self._noise = asyncio.get_running_loop(), random.Random(handle.rank)
        self._collectives = self._looks = 0
        self._counters = self._reported = RankCounters()
        self._next_step = None

    def send(self, message, *_):
        self._loop.call_soon(self._receive, message)

    def close(self):
        if self._next_step:
            self._next_step.cancel()

    def _receive(self, message):
        match message:
            case Task() if message.run.work.kind is TaskKind.HEAL:
                self._tell(Inspection(self._rank))
                self._finish()
            case Task():
                play, *numbers = message.run.work.source.split()
                getattr(self, f"play_{play}")(*map(float, numbers))
            case Interrupt() if self._handle.busy:
                self.close()
                self._finish(RankState.INTERRUPTED, _failure("KeyboardInterrupt"))
            case Probe():
                self._looks += 1
                progress = hash((self._rank, self._looks * self._handle.busy))
                traffic = self._collectives * (1000 + self._rank)
                self._tell(
                    ProbeResult(self._rank, self._counters, progress, traffic, line="line 1")
                )

    def play_empty(self):
        self._finish()

    def play_same(self):
        self._print("".join(f"step {step}: loss 2.{step}\n" for step in range(LINES)))
        self._finish()

    def play_differing(self):
        losses = (self._noise.gauss(2, 0.05) for _ in range(LINES))
        self._print("".join(f"step {step}: loss {loss:.4f}\n" for step, loss in enumerate(losses)))
        self._finish()

    def play_collective(self):
        self._all_reduce()
        self._finish()

    def play_train(self, start, steps, step=0):
        """A step a second by the clock, since collectives would keep the ranks together."""
        if step:
            self._all_reduce()
            self._print(f"step {step}: loss {1 / step:.4f}\n")
        if step == steps:
            self._finish()
        else:
            wait = start + step + 1 - time.time()
            self._next_step = self._loop.call_later(wait, self.play_train, start, steps, step + 1)

    def play_fail(self):
        if self._rank == FAILING_RANK:
            self._finish(RankState.FAILED, _failure("ValueError: a bad batch"))
        else:
            self._finish()

    def play_hang(self):
        pass

    def _all_reduce(self):
        self._collectives += 1
        counts = GroupCounters("0", "gloo", self._world, self._collectives, timeout=1800.0)
        self._counters = RankCounters((counts,), group_count=1)

    def _print(self, text):
        self._handle.printed(text)

    def _finish(self, state=RankState.DONE, failure=None):
        if self._counters != self._reported:
            self._reported = self._counters
            self._tell(Report(self._rank, self._counters))
        self._tell(Finished(state, failure))

    def _tell(self, message):
        self._handle._on_frame(Frame(message, 0, b""))


def _failure(summary):
    traceback = f"Traceback (most recent call last):\n  Cell, line 1\n    step()\n{summary}"
    return Failure(summary, traceback, (1,), time.time())


class SimulatedHandle(EngineHandle):
    """The real one, less its pipes and signals."""

    def connect(self, world):
        self._tasks = self._side = SimulatedEngine(self, world)
        self.pid = os.getpid()  # whose memory the status then shows

    def printed(self, text):
        self._emit(self.rank, Text(text, task=self.task))

    def interrupt(self, task):
        if self.busy and task in (None, self.task):
            self._tasks.send(Interrupt(task))

    def stop(self):
        self._tasks.close()
        self.pid, self.busy = None, False

    def _read_output(self):
        pass

    close = pause_reading = resume_reading = _read_output


class SimulatedPool(EnginePool):
    worlds = {}  # noqa: RUF012 - one set of ranks for all of a process's engines

    async def warm_up(self, env, cold=False):
        await self.stop()
        self._close_engines()
        return Warm(None, False, 0)

    async def launch(self, launch, requests):
        self.rank_set = launch.rank_set
        emit, relay = (
            partial(f, launch.incarnation) for f in (self._sender.add, self._sender.relay)
        )
        for request in requests:
            size = int(request.env["WORLD_SIZE"])
            if size not in self.worlds:
                self.worlds[size] = read_ranks(f"0-{size - 1}")
            handle = SimulatedHandle(request.rank, emit, relay, self._changed.set)
            handle.connect(self.worlds[size])
            self.engines[request.rank] = handle
