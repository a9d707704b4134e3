"""A rank's trace from torch's profiler, made ready to be one part of all ranks' file."""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import torch

from ....protocol.errors import SpmdError
from ....protocol.profiling import PackTrace, Traced
from ..distributed.wrapping import around
from ..patches import Torch

_ROUNDS = 7
_MEETING_PATIENCE = timedelta(seconds=3)
_PIDS_PER_RANK = 100  # for its process and its GPUs
_TIDS_PER_RANK = 100_000
_RUNTIME = ("cuda_runtime", "cuda_driver", "ac2g")

Event = dict[str, Any]


class Trace:
    """The main thread starts and stops it, since torch profiles the thread that asks."""

    _running: ClassVar[list[Any]] = []  # torch's profiler, of which there can be only one

    def __init__(self, rank: int) -> None:
        _give_way_to_users_profiler()
        if torch._C._autograd._profiler_enabled():
            raise SpmdError("torch's profiler is already running, and there can be only one")
        self._rank, self._marks = rank, list[int]()
        self._profiler: Any = None
        self._events, self._base = list[Event](), 0

    def compare_clocks(self, store: Any, key: str, count: int) -> None:
        """The store releases all ranks at once. If they are slow to meet, their clocks will do."""
        with contextlib.suppress(RuntimeError):
            for turn in (f"spmd/clocks/{key}/{at}" for at in range(_ROUNDS)):
                if store.add(f"{turn}/arrived", 1) == count:
                    store.set(turn, "")
                store.wait([turn], _MEETING_PATIENCE)
                self._marks.append(time.time_ns())

    def start(self) -> None:
        kinds = torch.profiler.ProfilerActivity
        on_gpu = torch.cuda.is_initialized() and kinds.CUDA in torch.profiler.supported_activities()
        self._profiler = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_gpu])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of schedules, which this has none of
            self._profiler.start()
        self._running.append(self._profiler)

    @classmethod
    def stop(cls) -> None:
        with contextlib.suppress(RuntimeError):  # it must not reach the user's loop
            while cls._running:
                cls._running.pop().stop()

    def read(self) -> Traced | None:
        if not self._profiler:
            return None
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            trace = json.loads(file.read_text(errors="replace"), strict=False)
        self._profiler, self._base = None, trace.get("baseTimeNanoseconds", 0)
        self._events = list(renumbered(trace["traceEvents"], self._rank))
        size = sum(len(_compact(each)) + 1 for each in self._events)
        return Traced(size, socket.gethostname(), tuple(self._marks))

    def pack(self, call: PackTrace) -> bytes:
        shift = (self._base - call.origins[socket.gethostname()]) / 1000
        moved = (e | {"ts": round(e["ts"] + shift, 3)} if "ts" in e else e for e in self._events)
        return zlib.compress(",\n".join(map(_compact, moved)).encode(), 1)


@functools.cache
def _give_way_to_users_profiler() -> None:
    def prepare(original: Any, *arguments: Any, **options: Any) -> Any:
        Trace.stop()
        return original(*arguments, **options)

    Torch.PREPARE_TRACE.wrap(around(prepare))


def _compact(event: Event) -> str:
    return json.dumps(event, separators=(",", ":"))


def renumbered(events: list[Event], rank: int) -> Iterator[Event]:
    """With numbers of processes, threads and arrows that no other rank has, and with names.

    A thread that did nothing but call CUDA is one of ours, which wait for the GPU.
    """
    timed = [each for each in events if each["ph"] != "M" and isinstance(each.get("pid"), int)]
    working = {(each["pid"], each["tid"]) for each in timed if each.get("cat") not in _RUNTIME}
    on_gpu = {each["pid"] for each in timed if "stream" in each.get("args", ())}
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    pids, tids = dict[int, int](), dict[tuple[int, Any], int]()
    for event in timed:
        if (thread := (pid := event["pid"], event["tid"])) not in working or pid < 0:
            continue
        if pid not in pids:
            pids[pid] = (rank + 1) * _PIDS_PER_RANK + len(pids)
            name = f"rank {rank}" + f", GPU {pid}" * (pid in on_gpu)
            yield {"ph": "M", "name": "process_name", "pid": pids[pid], "args": {"name": name}}
        if thread not in tids:
            tids[thread] = (rank + 1) * _TIDS_PER_RANK + len(tids)
            named = {"tid": tids[thread], "args": {"name": names.get(thread, str(thread[1]))}}
            yield {"ph": "M", "name": "thread_name", "pid": pids[pid], **named}
        arrow = {"id": (rank + 1) * 2**32 + event["id"]} if isinstance(event.get("id"), int) else {}
        yield event | {"pid": pids[pid], "tid": tids[thread], **arrow}
