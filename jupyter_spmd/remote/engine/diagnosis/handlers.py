"""The calls of diffs and profiles, and what they leave on a rank between one and the next.

What needs torch is imported at its first use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ....protocol import diffs, profiling
from ....protocol.errors import SpmdError
from ....protocol.transfers import Packed
from ....transfer.serialization import Payload
from ..calls import Payloads, Procedures
from ..recovery.interface import NoRecovery
from ..runtime.moments import Moments
from .posts import Posts
from .profiler import Profiler
from .sampler import Sample, Sampler
from .summary import summarize

if TYPE_CHECKING:
    from .entries import Entries
    from .module_watch import ModuleWatch
    from .replicas import Comparison

_AWAIT_S = 1.0


@dataclass
class Diagnosis:
    """Calls come one at a time, on the main thread or on a visit's."""

    _rank: int
    _moments: Moments
    _payloads: Payloads
    _recovery: Callable[[], NoRecovery]
    _connect: Callable[[], Any]  # to the ranks' store
    _task: Callable[[], int]

    def __post_init__(self) -> None:
        self._comparison: Comparison | None = None
        self._watch: ModuleWatch | None = None
        self._profiler: Profiler | None = None
        self._for_next_cell: ModuleWatch | Profiler | None = None
        self._running: list[ModuleWatch | Profiler] = []
        self._computed_in: Any = None

    def install(self, procedures: Procedures) -> None:
        procedures.register(diffs.PostDigests, self._post_digests)
        procedures.register(diffs.CompareDigests, self._compare_digests)
        procedures.register(diffs.PostSamples, self._post_samples)
        procedures.register(diffs.CompareSamples, self._compare_samples)
        procedures.register(diffs.CompareToReference, self._compare_to_reference)
        procedures.register(diffs.WatchModules, self._watch_modules)
        procedures.register(diffs.EndWatch, self._end_watch)
        procedures.register(profiling.BeginProfile, self._begin_profile)
        procedures.register(profiling.AwaitProfile, self._await_profile)
        procedures.register(profiling.PostProfile, self._post_profile)
        procedures.register(profiling.Summarize, self._summarize)
        procedures.register(profiling.PackTrace, self._pack_trace)
        procedures.register(profiling.DropProfile, self._drop_profile)

    def begin_cell(self) -> None:
        waiting, self._for_next_cell, self._computed_in = self._for_next_cell, None, None
        if waiting:
            self._begin(waiting)

    def end_task(self) -> None:
        while self._running:
            self._running.pop().end()

    def _begin(self, observer: ModuleWatch | Profiler) -> None:
        self._running.append(observer)
        observer.begin()

    @functools.cached_property
    def _store(self) -> Any:
        if not find_spec("torch"):
            raise SpmdError("this needs torch, and the ranks' Python has none")
        return self._connect()

    @property
    def _posts(self) -> Posts:
        return Posts(self._store)

    def _entries(self, names: tuple[str, ...]) -> Entries:
        from .entries import Entries

        self._recovery().wait_for_stream()  # in a way that can be interrupted
        return Entries(names)

    def _post_digests(self, call: diffs.PostDigests) -> None:
        posts = self._posts
        from .replicas import post_digests

        post_digests(posts, self._rank, self._entries(call.names))

    def _compare_digests(self, call: diffs.CompareDigests) -> diffs.Compared:
        from .replicas import Comparison

        self._comparison = Comparison(self._posts, call)
        return self._comparison.result()

    def _post_samples(self, call: diffs.PostSamples) -> None:
        from .replicas import post_samples

        post_samples(self._posts, self._rank, self._entries(call.names))

    def _compare_samples(self, _: diffs.CompareSamples) -> diffs.Compared:
        assert self._comparison
        return self._comparison.read_samples()

    def _compare_to_reference(self, call: diffs.CompareToReference) -> diffs.Compared:
        from .reference import compare

        return compare(self._rank, call, self._computed_in)

    def _watch_modules(self, call: diffs.WatchModules) -> None:
        _ = self._store
        from .module_watch import ModuleWatch

        self._for_next_cell = self._watch = ModuleWatch(self._rank, call)

    def _end_watch(self, _: diffs.EndWatch) -> diffs.Compared:
        watch, self._watch, self._for_next_cell = self._watch, None, None
        self._computed_in = watch and watch.coarsest
        return watch.result() if watch else diffs.Compared()

    def _begin_profile(self, call: profiling.BeginProfile) -> None:
        store, trace = self._store, None
        self._drop_profile()
        if call.traced:
            from .trace import Trace

            trace = Trace(self._rank)
            trace.compare_clocks(store, str(self._task()), len(call.traced))
        sampler = Sampler(self._recovery, self._moments.latest_step)
        self._profiler = profiler = Profiler(sampler, trace, call.seconds)
        if call.steps:
            self._moments.call_after(call.steps, profiler.end)
        if call.steps or call.seconds:
            self._begin(profiler)
        else:
            self._for_next_cell = profiler

    def _current(self) -> Profiler:
        if not self._profiler:
            raise SpmdError("the script has ended, and its samples with it. Take a shorter profile")
        return self._profiler

    def _await_profile(self, _: profiling.AwaitProfile) -> profiling.Progress:
        return profiling.Progress(self._current().ended.wait(_AWAIT_S))

    def _post_profile(self, _: profiling.PostProfile) -> profiling.Posted:
        return self._current().post(self._posts, self._rank)

    def _summarize(self, call: profiling.Summarize) -> profiling.Summary:
        reports = {rank: self._posts.take(f"profile/{rank}") for rank in call.ranks}
        samples = {rank: [*map(Sample._make, each["samples"])] for rank, each in reports.items()}
        return summarize(samples, [e["step_time"] for e in reports.values() if e["step_time"]])

    def _pack_trace(self, call: profiling.PackTrace) -> Packed:
        trace = self._current().trace
        assert trace
        return Packed(self._payloads.offer(Payload([memoryview(trace.pack(call))]), call.identity))

    def _drop_profile(self, _: object = None) -> None:
        """A trace runs on to its last step, since only the main thread can end it."""
        if self._profiler:
            self._profiler.stop_sampling()
        self._profiler = self._for_next_cell = None
