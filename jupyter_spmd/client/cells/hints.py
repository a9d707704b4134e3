"""The line under a running cell that says what it is waiting for."""

from __future__ import annotations

import time

from ...output.transcript import Transcript
from ...output.wording import CHECKING_GROUPS
from ...protocol.events import RankState
from ...protocol.ranks import Ranks, name_ranks

_HINT_AFTER_S = 2.0


class Hints:
    def __init__(self, transcript: Transcript, how_to_stop: str) -> None:
        self._transcript, self._how_to_stop = transcript, how_to_stop
        self._trouble_since: float | None = None

    def current(self, interrupted: bool, debugged_elsewhere: Ranks) -> str:
        transcript = self._transcript
        if debugged_elsewhere:
            return f"Another debugger has stopped {name_ranks(debugged_elsewhere)}."
        waiting = transcript.ranks_in(RankState.WAITING)
        if not interrupted and (transcript.prompts or transcript.stops):
            self._trouble_since = None
            return ""
        if not (transcript.failures or waiting or interrupted):
            self._trouble_since = None
            return transcript.quiet
        self._trouble_since = self._trouble_since or time.monotonic()
        if time.monotonic() - self._trouble_since < _HINT_AFTER_S:
            return ""
        if not transcript.busy:
            return CHECKING_GROUPS
        working = name_ranks(transcript.busy - waiting or transcript.busy)
        if interrupted and transcript.awaits_step:
            return "Stopping at the end of this step. Interrupt again to stop at once."
        if interrupted:
            return f"Waiting for {working} to stop. Interrupt again to get the notebook back."
        sentences = [
            f"Rank {first} failed ({transcript.failures[first].summary})."
            for first in transcript.root_causes_first()[:1]
        ]
        sentences.append(f"Still at work: {working}.")
        if waiting:
            sentences.append(f"To be released after that: {name_ranks(waiting)}.")
        return f"{' '.join(sentences)} {self._how_to_stop}\n{transcript.quiet}".strip()
