"""One profile on one rank: when its sampler and its trace begin and end."""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING

from ....protocol.profiling import Posted
from .posts import Posts
from .sampler import Sampler

if TYPE_CHECKING:
    from .trace import Trace


class Profiler:
    """With a trace, the main thread begins and ends it."""

    def __init__(self, sampler: Sampler, trace: Trace | None, seconds: float) -> None:
        self._sampler, self.trace, self._seconds = sampler, trace, seconds
        self.ended = threading.Event() if trace else sampler.ended

    def begin(self) -> None:
        if self.trace:
            self.trace.start()
        self._sampler.start(self._seconds or math.inf)

    def end(self) -> None:
        self._sampler.stop()
        if self.trace and not self.ended.is_set():
            self.trace.stop()
            self.ended.set()

    def stop_sampling(self) -> None:
        self._sampler.stop()

    def post(self, posts: Posts, rank: int) -> Posted:
        self._sampler.stop()
        if report := self._sampler.report():
            posts.put(f"profile/{rank}", report)
        return Posted(bool(report), self.trace.read() if self.trace else None)
