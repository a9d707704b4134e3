"""Sampling what a rank's main thread is doing, from a thread that lasts only as long as that.

All ranks look at the same ticks of the wall clock, so that their samples can be laid side by side.
"""

from __future__ import annotations

import atexit
import enum
import functools
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import psutil

from ...common.stacks import Frame, current_frames, is_cell, is_library
from ...paths import BUNDLE
from ..recovery.interface import NoRecovery

TICK_S = 0.025
_MOST_SAMPLES = 1024  # a longer profile keeps every second tick, then every fourth, and so on
_TICKS_PER_MEMORY = 5
_SECOND_LOOK_S = 0.001
_LOADERS = ("/torch/utils/data/", "/torchdata/", "/accelerate/data_loader.py")
_COLLECTIVES = ("/distributed/distributed_c10d.py", "/distributed/_functional_collectives.py")
_AUTOGRAD = "/torch/autograd/"
_COMMUNICATING = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/_ops.py", _AUTOGRAD)


class Activity(str, enum.Enum):
    COMPUTING = "computing"
    LOADING = "loading"
    WAITING = "waiting"
    STANDING = "standing"  # which is waiting if it is ahead of a peer, and else its own work


class Sample(NamedTuple):
    tick: int
    step: int
    activity: Activity
    place: str
    counts: dict[str, int]  # of the operations that it has started, by what they are matched on
    memory: tuple[int, int]  # resident, and on its GPU


class Sampler:
    """Owns the thread and its samples. Any thread may stop it."""

    def __init__(
        self, recovery: Callable[[], NoRecovery], steps: Callable[[], tuple[int, float] | None]
    ) -> None:
        self._recovery, self._steps = recovery, steps
        self._samples, self._every = list[Sample](), 1
        self._first_step = self._last_step = (0, 0.0)
        self.ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, seconds: float) -> None:
        until = time.time() + seconds
        self._thread = threading.Thread(None, self._run, "spmd-sample", [until], daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # a thread that is in torch as Python ends aborts the process

    def stop(self) -> None:
        self.ended.set()
        if self._thread:
            self._thread.join()
        atexit.unregister(self.stop)

    def report(self) -> dict[str, Any] | None:
        (first, began), (last, ended) = self._first_step, self._last_step
        step_time = (ended - began) / (last - first) if last > first else None
        return {"samples": self._samples, "step_time": step_time} if self._samples else None

    def _run(self, until: float) -> None:
        # It stays open, since each further system call would pass the GIL back and forth.
        stat = f"/proc/self/task/{os.getpid()}/stat" if sys.platform == "linux" else os.devnull
        with open(stat, "rb", buffering=0) as file:
            self._sample(until, file.fileno())
        self.ended.set()

    def _sample(self, until: float, stat: int) -> None:
        tick, process, memory = int(time.time() / TICK_S), psutil.Process(), None
        while not self.ended.wait(_time_of(tick + 1) - time.time()) and time.time() < until:
            # A call that keeps the GIL makes this late, and then counts for all of its ticks.
            ticks = range(tick + 1, max(tick + 1, int(time.time() / TICK_S - 0.5)) + 1)
            seen, tick = self._look(stat), ticks[-1]
            if not (step := self._steps()):
                continue
            if not memory or tick % _TICKS_PER_MEMORY == 0:
                memory = process.memory_info().rss, _gpu_memory()
            self._samples += (
                Sample(t, step[0], *seen, memory) for t in ticks if t % self._every == 0
            )
            while len(self._samples) > _MOST_SAMPLES:
                self._every *= 2
                self._samples = [each for each in self._samples if each.tick % self._every == 0]
            self._last_step = max(self._last_step, step)
            self._first_step = self._first_step if self._first_step[0] else self._last_step

    def _look(self, stat: int) -> tuple[Activity, str, dict[str, int]]:
        is_asleep = os.pread(stat, 128, 0).rpartition(b") ")[2].startswith(b"S")
        counts, uses_gpu = self._recovery().operation_counts()
        with current_frames() as frames:
            frame = frames[threading.main_thread().ident or 0]
            spot, (files, place) = (id(frame), frame.f_lasti), _read_stack(frame)
            del frame, frames
        if any(map(_is_loader, files)):
            return Activity.LOADING, place, counts
        innermost = next((file for file in files if not file.startswith(BUNDLE)), "")
        if uses_gpu:
            # A wait for the GPU may spin, in any call, and is for its own kernels or for a peer's.
            stands = is_asleep or (_AUTOGRAD not in innermost and _is_still_at(spot))
            return Activity.STANDING if stands else Activity.COMPUTING, place, counts
        is_in_torch = is_asleep and any(folder in innermost for folder in _COMMUNICATING)
        if counts and (is_in_torch or innermost.endswith(_COLLECTIVES)):
            return Activity.WAITING, place, counts
        return Activity.STANDING if is_asleep else Activity.COMPUTING, place, counts


def _time_of(tick: int) -> float:
    """With a jitter, or a loop of a fitting pace would always be found in one place."""
    return (tick + zlib.crc32(str(tick).encode()) / 2**32) * TICK_S


def _read_stack(innermost: FrameType) -> tuple[list[str], str]:
    """The frames' files from the inside out, and the innermost line that is the user's."""
    files, place = [], ""
    frame: FrameType | None = innermost
    while frame:
        files.append(file := frame.f_code.co_filename)
        if not place and _is_users(file):
            line = frame.f_lineno
            place = (
                Frame(file, line, "").place if is_cell(file) else f"{os.path.basename(file)}:{line}"
            )
        frame = frame.f_back
    return files, place


@functools.lru_cache(1024)
def _is_users(file: str) -> bool:
    return is_cell(file) or not (is_library(file) or file.startswith(("<", BUNDLE)))


@functools.lru_cache(1024)
def _is_loader(file: str) -> bool:
    return any(folder in file for folder in _LOADERS)


def _is_still_at(spot: tuple[int, int]) -> bool:
    time.sleep(_SECOND_LOOK_S)
    with current_frames() as frames:
        frame = frames[threading.main_thread().ident or 0]
        return spot == (id(frame), frame.f_lasti)


def _gpu_memory() -> int:
    cuda = sys.modules["torch"].cuda
    return (
        sum(map(cuda.memory_allocated, range(cuda.device_count()))) if cuda.is_initialized() else 0
    )
