"""Counting down to a job's time limit, with no calls to SLURM until the end is near."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from ...output.wording import duration
from ...schedulers.base import JobState, Phase

_LONGEST_NOTICE_S = 600
_SHARE_OF_LIMIT = 0.25
_CHECK_AHEAD_S = 10
_SHORTEST_GAP_S = 30  # squeue costs the whole cluster


class TimeLimit:
    """Owns the deadline. The thread that has asked SLURM writes it, and any thread reads it."""

    def __init__(self) -> None:
        self.deadline: float | None = None  # by `time.time()`, which goes on while a laptop sleeps
        self._notice = 0.0
        self._next_check = self._noted_at = -math.inf

    def note(self, state: JobState) -> None:
        if state.phase is Phase.UNKNOWN:  # the controller is silent
            return
        self.deadline = None if state.left is None else time.time() + state.left
        self._notice = min(_LONGEST_NOTICE_S, (state.limit or 0) * _SHARE_OF_LIMIT)
        self._noted_at = time.monotonic()

    @property
    def is_known(self) -> bool:
        return self._noted_at > -math.inf

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self._noted_at < _SHORTEST_GAP_S

    @property
    def left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - time.time())

    def check(self, ask_again: Callable[[], None]) -> None:
        """Near the end, since the limit may have been raised, and for as long as it is unknown."""
        left = self.left if self.is_known else 0
        if left is None or left > self._notice + _CHECK_AHEAD_S:
            return
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + max(_SHORTEST_GAP_S, left / 3)
            ask_again()

    def warning(self, title: str) -> str:
        if (left := self.left) is None or left > self._notice:
            return ""
        clock = time.strftime("%H:%M", time.localtime(self.deadline))
        when = f"in {duration(left)}, at {clock}" if left >= 1 else "now"
        return f"Warning: {title} reaches its time limit {when}."
