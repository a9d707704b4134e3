"""One rank's output in one cell, as a terminal would show it, within a fixed amount of memory."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass

from ..protocol.events import Display
from .folding import outline

MAX_LINE_CHARS = 10_000
OMITTED = "… lines left out here; %spmd_output shows them all …"
_LINE_COST = 50  # what a line is charged beyond its characters
_DISPLAY_COST = 2_000
_MAX_OUTLINES = 50_000

Key = tuple[str, int]


@dataclass(slots=True)
class Entry:
    """A line or a display. Entries of different ranks that have one key belong together."""

    key: Key  # the outline, and how often this rank has printed that outline before
    serial: int
    text: str
    cost: int
    rich: Display | None = None


class RankLog:
    """Keeps the start and the end, together at most `budget` characters."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._serial = 0
        self._clear()

    def _clear(self) -> None:
        self._head: list[Entry] = []
        self._tail: deque[Entry] = deque()
        self._head_room = self._budget // 3
        self._tail_room = self._budget - self._head_room
        self._omitted = False
        self._seen: Counter[str] = Counter()
        self._partial = ""
        self._updatable: dict[str, Entry] = {}
        self._clear_pending = False

    def clear(self, wait: bool) -> None:
        if wait:
            self._clear_pending = True
        else:
            self._clear()

    def write(self, text: str) -> None:
        if self._clear_pending:
            self._clear()
        *lines, partial = (self._partial + text).split("\n")
        overwritten = partial.rstrip("\r").rfind("\r") + 1
        self._partial = partial[overwritten:][: MAX_LINE_CHARS + 1]
        if partial.endswith("\r"):
            self._partial = self._partial.rstrip("\r") + "\r"
        lines = [
            _visible(line) if "\r" in line or len(line) > MAX_LINE_CHARS else line for line in lines
        ]
        outlines = outline("\n".join(lines)).split("\n") if lines else []
        # In a flood, lines that the rest of this text would push out are only counted.
        surplus = len(lines) - self._budget // _LINE_COST
        if surplus > 0 and self._omitted:
            self._seen.update(outlines[:surplus])
            del lines[:surplus], outlines[:surplus]
        for line, shape in zip(lines, outlines, strict=True):
            self._add(shape, line, len(line) + _LINE_COST)

    def display(self, display: Display) -> None:
        text = str(display.data.get("text/plain", ""))
        rich = display if display.data.keys() - {"text/plain"} else None
        if display.update:
            if entry := self._updatable.get(display.display_id or ""):
                entry.text, entry.rich = text[:MAX_LINE_CHARS], rich
            return
        self.write("\n" if self._partial and not self._clear_pending else "")
        if rich or display.display_id:
            entry = self._add("\0display", text[:MAX_LINE_CHARS], _DISPLAY_COST)
            entry.rich = rich
            if display.display_id:
                self._updatable[display.display_id] = entry
        else:
            self.write(text + "\n")

    def entries(self, with_partial: bool = True) -> list[Entry]:
        entries = self._head.copy()
        if self._omitted:
            entries.append(Entry((OMITTED, 0), self._tail[0].serial - 1, OMITTED, 0))
        entries += self._tail
        if with_partial and (text := _visible(self._partial)):
            shape = outline(text)
            entries.append(Entry((shape, self._seen[shape]), self._serial + 1, text, 0))
        return entries

    def text(self) -> str:
        return "\n".join(entry.text for entry in self.entries())

    def _add(self, shape: str, text: str, cost: int) -> Entry:
        if len(self._seen) > _MAX_OUTLINES:
            self._seen.clear()
        self._serial += 1
        entry = Entry((shape, self._seen[shape]), self._serial, text, cost)
        self._seen[shape] += 1
        if self._head_room > 0:
            self._head.append(entry)
            self._head_room -= cost
            return entry
        self._tail.append(entry)
        self._tail_room -= cost
        while self._tail_room < 0 and len(self._tail) > 1:
            self._tail_room += self._tail.popleft().cost
            self._omitted = True
        return entry


def _visible(line: str) -> str:
    """What is left of a line after its carriage returns, cut to the limit."""
    line = line.rstrip("\r").rpartition("\r")[2]
    return line if len(line) <= MAX_LINE_CHARS else line[:MAX_LINE_CHARS] + " … (line cut)"
