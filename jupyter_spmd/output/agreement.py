"""Holding the nodes' events for a moment, so that ranks that agree cost one event in all.

What is held is a tree. Each rank's events are a path from its root, and ranks share a path for as
long as they have said the same. Text is compared by lines, since each node cuts it where it likes.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from operator import attrgetter

from ..protocol.codec import to_json
from ..protocol.events import Cleared, Display, Event, Finished, Text
from ..protocol.ranks import Ranks

Output = Text | Display | Cleared


@dataclass(eq=False, slots=True)
class _Part:
    event: Event  # as its first rank said it
    order: int
    text: str = ""  # the piece of a `Text` that this is
    ranks: set[int] = field(default_factory=set)
    sequels: dict[Hashable, _Part] = field(default_factory=dict)


class Agreement:
    """Owns the tree of held events. The hub's loop calls it."""

    def __init__(self) -> None:
        self._sealed: list[Event] = []
        self.size = 0  # about the bytes that are held
        self.joins = 0  # how often ranks have said what others had
        self._begin()

    def _begin(self) -> None:
        self._root = _Part(Event(), 0)
        self._count = 0
        self._last: dict[int, _Part] = {}  # by rank
        self._endings: dict[Hashable, _Part] = {}  # apart, as ranks that differed still end alike
        self._ended: set[int] = set()

    def add(self, event: Output | Finished) -> Ranks | set[int]:
        """Returns all ranks that have said just what these have, and no more."""
        if not self._ended.isdisjoint(event.ranks):
            self._seal()
        if isinstance(event, Finished):
            self._end(event)
            return frozenset()
        places: dict[_Part, list[int]] = {}
        for rank in event.ranks:
            places.setdefault(self._last.get(rank, self._root), []).append(rank)
        part = self._root
        for place, ranks in places.items():
            if isinstance(event, Text):
                part = self._follow_text(place, event, ranks)
            else:
                key = to_json(vars(event) | {"ranks": None, "time": None})
                part = self._sequel(place, key, event, len(key))
                part.ranks.update(ranks)
            self._last.update(dict.fromkeys(ranks, part))
        return frozenset() if part.sequels else part.ranks

    def _end(self, event: Finished) -> None:
        key = event.task, event.state, event.failure, event.result
        if not (part := self._endings.get(key)):
            part = self._endings[key] = _Part(event, 0)
            self.size += len(event.failure.traceback) if event.failure else 0
        else:
            self.joins += 1
            assert isinstance(part.event, Finished)
            if event.failure and (known := part.event.failure) and event.failure.time < known.time:
                part.event = event  # the earliest failure is shown first
        part.ranks |= event.ranks
        self._ended |= event.ranks

    def _sequel(self, place: _Part, key: Hashable, event: Event, size: int) -> _Part:
        if part := place.sequels.get(key):
            self.joins += 1
            return part
        self._count += 1
        self.size += size
        return place.sequels.setdefault(key, _Part(event, self._count))

    def _follow_text(self, place: _Part, event: Text, ranks: list[int]) -> _Part:
        text = event.text
        while text:
            key = _key_of(event.task, text)
            part = self._sequel(place, key, event, len(text))
            if not part.text:
                part.text = text
            elif not text.startswith(part.text):
                part = place.sequels[key] = _split(part, _shared_lines(text, part.text))
            part.ranks.update(ranks)
            place, text = part, text[len(part.text) :]
        return place

    def take(self) -> list[Event]:
        """Every event added since the last call, in each rank's order."""
        self._seal()
        taken, self._sealed, self.size = self._sealed, [], 0
        return taken

    def _seal(self) -> None:
        if self._root.sequels:
            self._sealed += map(_event_of, _runs_from(self._root))
        for ending in self._endings.values():
            self._sealed.append(replace(ending.event, ranks=frozenset(ending.ranks)))
        self._begin()


def _runs_from(root: _Part) -> list[list[_Part]]:
    """All parts, in the order in which they came. Each run of them makes one event."""
    parts = list(root.sequels.values())
    for part in parts:
        parts += part.sequels.values()
    parts.sort(key=attrgetter("order"))  # which keeps the halves of a split in order
    runs: list[list[_Part]] = []
    for part in parts:
        if runs and _continues(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


def _key_of(task: int, text: str) -> Hashable:
    return task, text[: text.find("\n") + 1 or None]


def _shared_lines(one: str, other: str) -> int:
    """The length of the whole lines that both begin with."""
    shared, most = 0, min(len(one), len(other))
    while shared < most:
        middle = (shared + most + 1) // 2
        if one.startswith(other[shared:middle], shared):
            shared = middle
        else:
            most = middle - 1
    return one.rfind("\n", 0, shared) + 1


def _split(part: _Part, length: int) -> _Part:
    """Returns the first half. `part` stays the second, as ranks have that for their last."""
    first = _Part(part.event, part.order, part.text[:length], set(part.ranks))
    part.text = part.text[length:]
    first.sequels[_key_of(part.event.task, part.text)] = part
    return first


def _continues(part: _Part, following: _Part) -> bool:
    alike = part.event.task == following.event.task and part.ranks == following.ranks
    return alike and bool(part.text and following.text)


def _event_of(run: list[_Part]) -> Event:
    event, ranks = run[0].event, frozenset(run[0].ranks)
    if isinstance(event, Text):
        return Text("".join(part.text for part in run), event.time, task=event.task, ranks=ranks)
    return replace(event, ranks=ranks)
