"""The calls that make up a profile, in their order."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...options import values
from ...protocol import messages, profiling
from ...protocol.errors import SpmdError
from ...protocol.events import RankState
from ...protocol.ranks import Ranks, name_ranks
from ...protocol.work import Procedure
from ..cells.calls import CallFailed, call
from ..cells.pausing import between_steps
from ..variables.steps import Steps
from . import trace_file
from .results import Profile

MAX_SECONDS = 3600
MAX_TRACED_STEPS = 100
_DEFAULT_SECONDS = 5
_DEFAULT_STEPS = 3
_ASK_EVERY_S = 10
_PROGRESS_EVERY_S = 0.2
_RUNNING = (RankState.RUNNING, RankState.WAITING)


@dataclass(frozen=True)
class Extent:
    """With neither seconds nor steps, it is of a cell's body."""

    seconds: float
    steps: int
    trace: Path | None


def read_extent(duration: object, steps: object, trace: Any, has_body: bool) -> Extent:
    file = None if trace is None else trace_file.checked(os.fspath(trace))
    if has_body:
        if duration is not None or steps is not None:
            raise SpmdError(
                "%%spmd_profile lasts as long as its body. Leave out the time or steps=."
            )
        return Extent(0, 0, file)
    if duration is not None and (steps is not None or file):
        raise SpmdError("Give a time, or else steps=. A trace goes by steps, as in steps=3.")
    if steps is None and not file:
        return Extent(_read_seconds(_DEFAULT_SECONDS if duration is None else duration), 0, None)
    count = values.whole_number(1, MAX_TRACED_STEPS if file else 10**6)
    return Extent(
        0, values.read_option("steps", count, _DEFAULT_STEPS if steps is None else steps), file
    )


def _read_seconds(given: object) -> float:
    """Unlike a job's time, a bare number is seconds."""
    with contextlib.suppress(ValueError):
        short = re.fullmatch(r"([0-9.]+)\s*(m?)s?", text := str(given).strip().lower())
        is_minutes = text.endswith("m")
        seconds = (
            values.seconds(text)
            if is_minutes or not short
            else float(short[1]) / (1000 if short[2] else 1)
        )
        if 0 < seconds <= MAX_SECONDS:
            return seconds
    raise SpmdError(f"{str(given)[:40]!r} is not a time of up to an hour, such as 5s or 2m.")


def take(
    steps: Steps, ranks: Ranks, extent: Extent, run_body: Callable[[], object] | None
) -> Profile:
    try:
        return _Profiling(steps, ranks, extent).take(run_body)
    except CallFailed as failure:
        raise SpmdError(f"There is no profile. {failure}", code=failure.code) from None


class _Profiling:
    def __init__(self, steps: Steps, ranks: Ranks, extent: Extent) -> None:
        self._steps, self._ranks, self._extent = steps, ranks, extent

    def _call(self, procedure: Procedure[Any], ranks: Ranks | None = None) -> dict[int, Any]:
        return call(self._steps.connection, ranks or self._ranks, procedure, at_once=True)

    def take(self, run_body: Callable[[], object] | None) -> Profile:
        if not run_body:
            self._ranks = self._running()
        begin = profiling.BeginProfile(self._extent.seconds, self._extent.steps)
        begin = replace(begin, traced=self._ranks) if self._extent.trace else begin
        try:
            if run_body:
                call(self._steps.connection, self._ranks, begin)
                run_body()
            else:
                self._begin_beside_cell(begin)
                self._wait()
            return self._collect()
        finally:
            with contextlib.suppress(SpmdError):
                self._call(profiling.DropProfile())

    def _running(self) -> Ranks:
        status = self._steps.connection.call(
            messages.GetStatus(False, False), messages.StatusReport
        )
        if running := {each.rank for each in status.ranks if each.state in _RUNNING} & self._ranks:
            return frozenset(running)
        raise SpmdError(
            f"No cell is running on {name_ranks(self._ranks)}. Start one with `%%spmd wait=false`, "
            "or put the code under %%spmd_profile."
        )

    def _begin_beside_cell(self, begin: profiling.BeginProfile) -> None:
        if not begin.steps:
            self._call(begin)
            return
        with between_steps(self._steps.connection, self._ranks) as paused:
            if not paused.ranks >= self._ranks:
                raise SpmdError("There is no profile: the cell ended before its next step.")
            call(self._steps.connection, self._ranks, begin)

    def _wait(self) -> None:
        began = time.monotonic()
        asked_at = began
        while True:
            self._steps.progress.say(f"Profiling for {time.monotonic() - began:.0f} s so far…")
            # Asking takes the ranks' time too.
            due = min(began + self._extent.seconds, asked_at + _ASK_EVERY_S)
            if (left := due - time.monotonic()) > 0:
                time.sleep(min(left, _PROGRESS_EVERY_S))
            elif all(each.has_ended for each in self._call(profiling.AwaitProfile()).values()):
                return
            else:
                asked_at = time.monotonic()

    def _collect(self) -> Profile:
        posted: dict[int, profiling.Posted] = self._call(profiling.PostProfile())
        profile = Profile((), (), 0, None)
        if sampled := frozenset(rank for rank, each in posted.items() if each.has_samples):
            (summary,) = self._call(
                profiling.Summarize(sampled), frozenset({min(sampled)})
            ).values()
            profile = Profile(**vars(summary))
        if not (file := self._extent.trace):
            return profile
        traces = {rank: each.trace for rank, each in posted.items() if each.trace}
        first = [rank for each in profile.findings for rank in sorted(each.ranks)[:2]]
        return replace(
            profile, trace=file, traced=trace_file.write(self._steps, file, traces, first)
        )
