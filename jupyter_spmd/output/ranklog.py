"""One rank's output in one cell, as a terminal would show it, within a fixed amount of memory."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable, Mapping, Reversible, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ..protocol.events import WIDGET_ID, Display
from ..protocol.ranks import Ranks
from .abridging import Abridged, with_gaps
from .backlog import Backlog, Lines, count_outlines
from .displays import Shown
from .fields import outline
from .rows import OMITTED, Row, alarm_in, may_alarm
from .screen import CURSOR_UP, MAX_LINE_CHARS, has_controls, split_off_bar, unfinished, visible

DISPLAY = "\0display"  # the outline of every display
LINE_COST = 50  # what a line is charged beyond its characters
_DISPLAY_COST = 200
_MOST_UPDATABLE = 1_000
_MOST_IN_PLACE = 8
_FLOOD_S = 1.0  # a log that is filled anew in this time is a flood, of which less is kept
_SMALLEST_THINNED = 200_000
_BURST_CHARS = 4_000  # at once, which may be the start of a flood


@dataclass(slots=True, eq=False)
class Entry:
    """A line or a display."""

    outline: str
    occurrence: int  # how often this rank has printed that outline before
    serial: int
    text: str
    time: float
    calm: bool = False  # known to be no alarm
    shown: Shown | None = None
    redrawn: bool = False  # as a progress bar is
    display_id: str = ""
    in_place: bool = False  # a display that is being updated or redrawn

    @property
    def is_widget(self) -> bool:
        """Those of different ranks merge by their text, as their HTML is hardly ever equal."""
        return self.display_id.startswith(WIDGET_ID)

    def alarm(self) -> Hashable:
        """What it is worth keeping for, where its neighbours are left out."""
        return self.serial if self.in_place else not self.calm and alarm_in(self.text)

    def as_row(self, ranks: Ranks) -> Row:
        return Row(ranks, self.text, self.shown, in_place=self.in_place, display_id=self.display_id)


@dataclass
class Excerpt:
    """A rank's entries from some point on. Those between `before` and `after` were not kept."""

    before: list[Entry]
    gap: Entry | None = None
    rescued: Sequence[Entry] = ()
    after: list[Entry] = field(default_factory=list)
    printed: Mapping[str, int] = field(default_factory=dict)  # how often, by outline


class RankLog:
    """Owns the kept lines of the ranks that share it, and their unfinished last line."""

    def __init__(self, budget: int) -> None:
        self._serial = 0
        self._budget = budget
        self.clearings = self._since_clearing = 0
        self.in_place: dict[str | int, Entry] = {}  # by display id, or by place after a clearing
        self.time = 0.0  # of the latest output; its owner sets it before each
        self._start(budget)

    def _start(self, budget: int) -> None:
        self._kept = Abridged(budget, _cost, Entry.alarm)
        self._backlog = Backlog(LINE_COST)
        self._printed: Counter[str] = Counter()
        self._partial = ""
        self._below: list[str] = []  # lines under the cursor, the nearest last
        self._updatable: dict[str, list[Entry]] = {}
        self._clear_pending = False

    def copy(self) -> RankLog:
        """The two share their entries, so it may have no display that can be updated."""
        twin = copy.copy(self)
        twin._kept, twin._backlog = self._kept.copy(), self._backlog.copy()
        twin._printed, twin._below, twin._updatable = self._printed.copy(), self._below.copy(), {}
        twin.in_place = self.in_place.copy()
        return twin

    @property
    def serial(self) -> int:
        """That of its latest entry."""
        self._catch_up()
        return self._serial

    @property
    def printed(self) -> Counter[str]:
        self._catch_up()
        return self._printed

    @property
    def size(self) -> int:
        unread = max(0, min(self._backlog.cost, self._kept.budget - self._kept.size))
        return self._kept.size + unread + len(self._partial)

    @property
    def is_used(self) -> bool:
        return bool(self._serial or self._partial or self._backlog)

    def shrink(self, budget: int) -> None:
        self._budget = budget
        self._kept.shrink(budget)

    def clear(self, wait: bool) -> None:
        self._clear_pending = True
        if not wait:
            self._since_clearing = 0
            self._clear_if_pending()

    def _clear_if_pending(self) -> None:
        if self._clear_pending:
            # These stay until they are drawn again, or a live view would flicker.
            redrawn = range(self._since_clearing)
            self.in_place = {at: entry for at, entry in self.in_place.items() if at in redrawn}
            self.clearings, self._since_clearing = self.clearings + 1, 0
            self._catch_up()
            self._start(self._budget)

    def write(self, text: str) -> None:
        self._clear_if_pending()
        text = self._partial + text
        may_flood = self._kept.last_lost or self._backlog or len(text) > _BURST_CHARS
        if may_flood and not (self._below or has_controls(text) or may_alarm(text)):
            self._put_off(text)
            return
        self._catch_up()
        first, *moves = CURSOR_UP.split(text)
        self._write_lines(first)
        for count, rest in zip(moves[::2], moves[1::2], strict=True):
            self._move_up(int(count or 1))
            self._write_lines(self._partial + rest)

    def _put_off(self, text: str) -> None:
        lines, end, rest = text.rpartition("\n")
        self._partial = unfinished(rest)
        # Filling it for the first time is no flood yet.
        room = self._kept.budget if self._kept.last_lost else 2 * self._kept.budget
        for passed in self._backlog.add(lines, self.time, room) if end else ():
            if self.time - passed.time < _FLOOD_S and self._kept.budget > _SMALLEST_THINNED:
                self._kept.thin_out()
            if self._kept.last_lost:
                self._pass_over(passed.text, passed.time)
            else:
                self._keep_the_start(passed)

    def _keep_the_start(self, lines: Lines) -> None:
        most = self._kept.budget // LINE_COST + 2  # more than fit
        parts = lines.text.split("\n", most)
        now, self.time = self.time, lines.time
        self._add_lines(parts[:most])
        self.time = now
        for rest in parts[most:]:
            self._pass_over(rest, lines.time)

    def _pass_over(self, text: str, time: float) -> None:
        earlier, end, last = text.rpartition("\n")
        if end:
            self._printed.update(counts := count_outlines(earlier))
            self._serial += counts.total()
        entry = self._entry(outline(visible(last)), visible(last), calm=True)
        entry.time = time
        self._kept.skip(entry)

    def _catch_up(self) -> None:
        if self._backlog:
            now = self.time
            for text, self.time, _ in self._backlog.take():  # noqa: B020
                self._add_lines(text.split("\n"))
            self.time = now

    def _move_up(self, count: int) -> None:
        for _ in range(count):
            if not (entry := self._kept.pop()):
                return
            if entry.outline is DISPLAY:
                self._kept.add(entry)
                return
            self._printed[entry.outline] -= 1
            self._below.append(visible(self._partial))
            self._partial = f"\r{entry.text}\r"

    def _write_lines(self, text: str) -> None:
        lines = text.split("\n")
        for at in range(1, min(len(lines), len(self._below) + 1)):
            lines[at] = f"\r{self._below.pop()}\r{lines[at]}"
        for at in range(len(lines) - 1) if "\r" in text else ():
            bar, lines[at] = split_off_bar(lines[at])
            lines[at + 1] = bar + lines[at + 1]
        self._partial = unfinished(lines.pop())
        if lines:
            self._add_lines(lines)

    def _add_lines(self, lines: list[str]) -> None:
        written, text = lines, "\n".join(lines)
        if has_controls(text) or max(map(len, lines)) > MAX_LINE_CHARS:
            lines = list(map(visible, lines))
        outlines = outline("\n".join(lines)).split("\n")
        calm, start = not may_alarm(text), 0
        # In a flood, lines that the rest of this text would push out are only counted.
        if calm and self._kept.last_lost:
            start = max(0, len(lines) - self._kept.budget // LINE_COST)
        if start:
            self._printed.update(outlines[: start - 1])
            self._serial += start - 1
            self._kept.skip(self._entry(outlines[start - 1], lines[start - 1]))
        entries = [
            self._entry(*pair, calm) for pair in zip(outlines[start:], lines[start:], strict=True)
        ]
        for entry, line in zip(entries, written[start:], strict=True) if "\r" in text else ():
            entry.redrawn = "\r" in line.rstrip("\r")
        self._kept.extend(entries)

    def display(self, display: Display, shown: Shown | None) -> None:
        text = str(display.data.get("text/plain", ""))
        if display.update:
            for entry in self._updatable.get(display.display_id or "", ()):
                entry.text, entry.shown = text[:MAX_LINE_CHARS], shown
            return
        self.write("\n" if visible(self._partial) and not self._clear_pending else "")
        if not (shown or display.display_id):
            self.write(text + "\n")
            return
        self._catch_up()
        entry = self._entry(DISPLAY, text[:MAX_LINE_CHARS])
        entry.shown, entry.display_id = shown, display.display_id or ""
        self._kept.add(entry)
        if entry.display_id or self.clearings:
            self._keep_in_place(entry)
        if display.display_id:
            twins = self._updatable.setdefault(display.display_id, [])
            twins[:] = *twins[-_MOST_UPDATABLE:], entry
            if len(self._updatable) > _MOST_UPDATABLE:
                del self._updatable[next(iter(self._updatable))]

    def _keep_in_place(self, entry: Entry) -> None:
        entry.in_place, self.in_place[entry.display_id or self._since_clearing] = True, entry
        self._since_clearing += not entry.display_id
        if len(self.in_place) > _MOST_IN_PLACE:
            closed = (key for key, each in self.in_place.items() if not (each.text or each.shown))
            self.in_place.pop(next(closed, next(iter(self.in_place)))).in_place = False

    def excerpt(self, serial: int = 0, with_open: bool = True) -> Excerpt:
        """What follows the entry with that serial number."""
        self._catch_up()
        kept = self._kept
        head, tail = _since(kept.head, serial), _since(kept.tail, serial)
        tail += self._open_lines() if with_open else ()
        if not kept.last_lost or kept.last_lost.serial <= serial:
            return Excerpt(head + tail)
        gap = Entry(OMITTED, 0, kept.last_lost.serial, OMITTED, kept.last_lost.time)
        rescued = [entry for entry in kept.rescued.values() if entry.serial > serial]
        return Excerpt(head, gap, sorted(rescued, key=lambda e: e.serial), tail, self._printed)

    def _open_lines(self) -> list[Entry]:
        texts = filter(str.strip, (visible(self._partial), *reversed(self._below)))
        return [
            Entry(shape, self._printed[shape], self._serial + 1, text, self.time, redrawn=True)
            for text in texts
            for shape in [outline(text)]
        ]

    def rows(self, rank: int) -> list[Row]:
        """Its exact lines, as those of `rank`."""
        excerpt, ranks = self.excerpt(), frozenset({rank})
        before, rescued, after = (
            [entry.as_row(ranks) for entry in part]
            for part in (excerpt.before, excerpt.rescued, excerpt.after)
        )
        return with_gaps(before, Row(ranks, OMITTED), rescued, after) if excerpt.gap else before

    def text(self) -> str:
        excerpt = self.excerpt()
        gap = [excerpt.gap] if excerpt.gap else []
        rescued = [*excerpt.rescued, *gap] if excerpt.rescued else []
        return "\n".join(entry.text for entry in excerpt.before + gap + rescued + excerpt.after)

    def _entry(self, shape: str, text: str, calm: bool = False) -> Entry:
        if len(self._printed) > self._kept.budget // 10:
            self._printed.clear()
        self._serial += 1
        self._printed[shape] = (occurrence := self._printed[shape]) + 1
        return Entry(shape, occurrence, self._serial, text, self.time, calm)


def _cost(entry: Entry) -> int:
    """A display's is fixed, since its text can change."""
    return _DISPLAY_COST if entry.outline is DISPLAY else len(entry.text) + LINE_COST


def _since(entries: Reversible[Entry], serial: int) -> list[Entry]:
    return list(takewhile(lambda entry: entry.serial > serial, reversed(entries)))[::-1]
