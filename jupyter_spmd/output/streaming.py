"""Rows for a screen that cannot take anything back, such as a terminal."""

from __future__ import annotations

from collections import deque

from ..protocol.ranks import Ranks
from .alignment import Aligned, shapes
from .merging import arrange, is_display, rows_of
from .outliers import Noise
from .ranklog import Entry, Excerpt, RankLog
from .rows import Row
from .transcript import Transcript

_PATIENCE_S = 2.0  # for ranks that may never print such a line
_PATIENCE_WITH_PRINTERS_S = 30.0  # for those that have before, and so are probably just behind
_REDRAW_S = 0.5
_MOST_BARS = 4
_MOST_DISPLAYS = 100
_HISTORY = 16  # earlier entries, which show which number is the step


class RowStream:
    """Hands out each row once, when all ranks have printed it or it has waited long enough."""

    def __init__(self, apart: Ranks | None = None) -> None:
        """With `apart`, it has only those ranks' rows, and does not merge them."""
        self._apart = apart
        self._shown: dict[int, int] = {}
        self._shown_open: dict[int, tuple[int, str]] = {}
        self._redrawn: dict[int, tuple[int, float]] = {}  # each log's serial, and since when
        self._displays: deque[tuple[Aligned, object]] = deque(maxlen=_MOST_DISPLAYS)
        self._noise = Noise()
        self._arrived: dict[Entry, float] = {}
        self.open: list[Row] = []  # lines that are still being written, such as progress bars

    def take(self, transcript: Transcript, now: float, everything: bool = False) -> list[Row]:
        logs = {
            r: log for r, log in transcript.logs.items() if r in (self._apart or transcript.logs)
        }
        busy = frozenset() if everything else transcript.busy & logs.keys()
        excerpts = {rank: log.excerpt(self._shown.get(rank, 0)) for rank, log in logs.items()}
        changing = {r: self._take_changing(r, logs[r], excerpts[r], r in busy, now) for r in logs}
        self.open = [row for group in arrange(changing) for row in rows_of(group, Noise())]
        if self._apart:
            groups = [group for rank in logs for group in arrange({rank: excerpts[rank]})]
        else:
            groups = self._due(excerpts, logs, busy, now)
        if everything:
            groups += self._updated()
        for group in groups:
            if is_display(group):
                self._displays.append((group, _content(group)))
            for rank, entry in group.items():
                if entry.serial <= logs[rank].serial:
                    self._shown[rank] = max(entry.serial, self._shown.get(rank, 0))
                else:  # before a prompt, say. It shows again if more is written to it.
                    self._shown_open[rank] = (entry.serial, entry.text)
        return [row for group in groups for row in rows_of(group, self._noise)]

    def _updated(self) -> list[Aligned]:
        """Displays that have changed since they were handed out."""
        updated = [group for group, content in self._displays if content != _content(group)]
        same = [each for each in self._displays if each[1] == _content(each[0])]
        self._displays = deque(same, _MOST_DISPLAYS)
        return updated

    def _take_changing(
        self, rank: int, log: RankLog, excerpt: Excerpt, busy: bool, now: float
    ) -> Excerpt:
        """Moves out the open lines, and bars above them that the cursor may come back to."""
        entries = excerpt.after if excerpt.gap else excerpt.before
        if entries and (entries[0].serial, entries[0].text) == self._shown_open.get(rank):
            del entries[0]
        seen, since = self._redrawn.get(rank, (0, now))
        self._redrawn[rank] = (log.serial, since := since if seen == log.serial else now)
        changing: list[Entry] = []
        while busy and entries and entries[-1].redrawn:
            above = log.serial - entries[-1].serial
            if above >= 0 and (now - since > _REDRAW_S or above >= _MOST_BARS):
                break
            changing.append(entries.pop())
        return Excerpt(changing[::-1])

    def _due(
        self, excerpts: dict[int, Excerpt], logs: dict[int, RankLog], busy: Ranks, now: float
    ) -> list[Aligned]:
        recent = {
            rank: log.excerpt(self._shown.get(rank, 0) - _HISTORY) for rank, log in logs.items()
        }
        history = {rank: each.before + each.after for rank, each in recent.items()}
        groups = arrange(excerpts, busy, shapes(history, by_occurrence=True))
        arrived, self._arrived = self._arrived, {}
        count = max((at for at, group in enumerate(groups, 1) if group.keys() >= busy), default=0)
        for at, group in enumerate(groups[count:], count):
            since = min(arrived.get(entry, now) for entry in group.values())
            if at == count and now - since > _PATIENCE_S:
                outline = next(iter(group.values())).outline
                expected = any(logs[rank].printed[outline] for rank in busy - group.keys())
                count += not expected or now - since > _PATIENCE_WITH_PRINTERS_S
            self._arrived |= dict.fromkeys(group.values(), since)
        return groups[:count]


def _content(group: Aligned) -> object:
    return [(entry.text, entry.shown) for entry in group.values()]
