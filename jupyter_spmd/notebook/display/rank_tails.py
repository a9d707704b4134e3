"""The last lines of ranks that do not fit in a snapshot, sent in turn for the widget to keep.

So any of thousands of ranks expands at a click, though the busy kernel may never hear of it.
"""

from __future__ import annotations

from ...output.ranklog import RankLog
from ...output.wording import without_colour
from ...protocol.ranks import Ranks

_INTERVAL_S = 1.0
_RANKS_AT_A_TIME = 80
_CHARS = 500


class Tails:
    def __init__(self) -> None:
        self._sent: dict[int, tuple[int, int]] = {}  # how far each log was, the stalest first
        self._due = 0.0

    def next(self, logs: dict[int, RankLog], covered: Ranks, now: float) -> dict[str, str]:
        if now < self._due:
            return {}
        self._due = now + _INTERVAL_S
        tails = {}
        for rank in [*sorted(logs.keys() - self._sent.keys()), *self._sent]:
            if rank in covered:
                continue
            if self._sent.get(rank) != (progress := (logs[rank].serial, logs[rank].size)):
                self._sent.pop(rank, None)
                self._sent[rank] = progress
                tails[str(rank)] = _end_of(without_colour(logs[rank].text()[-4 * _CHARS :]))
                if len(tails) == _RANKS_AT_A_TIME:
                    break
        return tails


def _end_of(text: str) -> str:
    return text if len(text) <= _CHARS else text[-_CHARS:].partition("\n")[2] or text[-_CHARS:]
