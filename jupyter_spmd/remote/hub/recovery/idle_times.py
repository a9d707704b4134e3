"""How long each rank has done nothing, from one probe after another. It reads no clock."""

from __future__ import annotations

from dataclasses import replace

from ....protocol.ranks import Ranks
from ...messages.recovery import ProbeResult
from .diagnosis import Seen


class IdleTimes:
    """Owns the previous probe of one rank set. Its coordinator calls it."""

    def __init__(self) -> None:
        self._seen: Seen = {}
        self._since: dict[int, float] = {}
        self.sending: Ranks = frozenset()  # those with traffic between the last two probes
        self.is_at_work = True  # some thread has moved between the last two probes
        self.compared_at: float | None = None  # the time still, at the last detailed probe

    def note(self, seen: Seen, now: float) -> None:
        before, earlier, self._seen = self._seen, self._since, seen
        self._since = {
            rank: earlier.get(rank, now)
            for rank, result in seen.items()
            if result.progress is not None and result == before.get(rank)
        }
        self.sending = frozenset(
            rank
            for rank, result in seen.items()
            if rank not in before or result.traffic != before[rank].traffic
        )
        self.is_at_work = any(
            result.progress is None or result.progress != before.get(rank, result).progress
            for rank, result in seen.items()
        )
        if self._since != earlier:
            self.compared_at = None

    def note_detail(self, seen: Seen, now: float) -> None:
        """A detailed probe has followed the latest probe. Ranks may have moved in between."""
        self._since = {
            rank: since
            for rank, since in self._since.items()
            if rank in seen and _outline(seen[rank]) == _outline(self._seen[rank])
        }
        self.compared_at = min(self.durations(now).values(), default=None)

    def durations(self, now: float) -> dict[int, float]:
        return {rank: now - since for rank, since in self._since.items()}


def _outline(seen: ProbeResult) -> object:
    return seen.line, seen.call, seen.counters and replace(seen.counters, histories=())
