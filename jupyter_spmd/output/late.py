"""What threads and child processes print between cells, when no notebook is following."""

from __future__ import annotations

from ..protocol.events import Display, Text
from ..protocol.ranks import name_ranks
from .merging import merge
from .ranklog import RankLog

_CHARS_KEPT = 2_000
_LINES_SHOWN = 5


class LateOutput:
    """Owns the end of each rank's output since its last cell. The hub's loop calls it."""

    def __init__(self) -> None:
        self._ends: dict[int, str] = {}  # by rank
        self._cell = 0

    def add(self, event: Text | Display, cell: int) -> None:
        text = event.text if isinstance(event, Text) else f"{event.data.get('text/plain', '')}\n"
        for rank in event.ranks:
            self._ends[rank] = (self._ends.get(rank, "") + text[-_CHARS_KEPT:])[-_CHARS_KEPT:]
        self._cell = cell

    def take(self) -> str:
        """A notice for the next cell, if there is anything to tell."""
        ends, self._ends = {rank: end for rank, end in self._ends.items() if end.strip()}, {}
        logs = {rank: RankLog(4 * _CHARS_KEPT) for rank in ends}
        for rank, log in logs.items():
            log.write("\n".join(ends[rank].rstrip("\n").split("\n")[-_LINES_SHOWN:]))
        if not (rows := merge(logs)[-_LINES_SHOWN:]):
            return ""
        heading = (
            f"After cell {self._cell} had ended, {name_ranks(logs)} printed more. "
            f"`%spmd_output cell={self._cell}` has all of it. The last lines:"
        )
        return "\n".join((heading, *map(str, rows)))
