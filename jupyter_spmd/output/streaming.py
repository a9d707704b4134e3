"""Merged rows for a screen that cannot take anything back, such as a terminal."""

from __future__ import annotations

from collections import defaultdict

from .merging import Row, align, rows_of
from .transcript import Transcript

_WAIT_FOR_OTHER_RANKS_S = 1.0


class RowStream:
    """Hands out each row once, when all ranks have printed it or it has waited long enough."""

    def __init__(self) -> None:
        self._shown: dict[int, int] = defaultdict(int)
        self._held_since: float | None = None

    def take(self, transcript: Transcript, now: float, everything: bool = False) -> list[Row]:
        busy = transcript.busy
        unseen = {
            rank: [e for e in log.entries(everything) if e.serial > self._shown[rank]]
            for rank, log in transcript.logs.items()
        }
        overdue = self._held_since is not None and now - self._held_since > _WAIT_FOR_OTHER_RANKS_S
        rows: list[Row] = []
        for entries in align(unseen):
            if not (everything or overdue or entries.keys() >= busy):
                if rows or self._held_since is None:
                    self._held_since = now
                return rows
            rows += rows_of(entries)
            self._shown.update({rank: entry.serial for rank, entry in entries.items()})
        self._held_since = None
        return rows
