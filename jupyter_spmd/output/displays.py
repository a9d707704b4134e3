"""A cell's rich displays: each distinct one held once, within a fixed amount of memory."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from ..protocol.events import Display

_MEMORY_BYTES = 64 * 2**20
_RANDOM_ID = re.compile(r"T_[0-9a-f]{5}")  # of a styled data frame


@dataclass(eq=False)
class Shown:
    data: dict[str, Any]  # emptied if it was let go, to save memory
    metadata: dict[str, Any]
    digest: str
    size: int


class Displays:
    """Owns the data of a transcript's displays."""

    def __init__(self, budget: int = _MEMORY_BYTES) -> None:
        self._budget = budget
        self._held: WeakValueDictionary[str, Shown] = WeakValueDictionary()
        self._added = 0

    def hold(self, display: Display) -> Shown | None:
        """None if it is only text. Equal pictures are one, whatever addresses their texts name."""
        rich = {mime: value for mime, value in display.data.items() if mime != "text/plain"}
        if not rich:
            return None
        content = json.dumps([rich, display.metadata], sort_keys=True)
        digest = hashlib.sha256(_RANDOM_ID.sub("", content).encode()).hexdigest()[:16]
        if shown := self._held.get(digest):
            return shown
        self._added += len(content)
        if self._added > self._budget:
            self._let_go()
        shown = self._held[digest] = Shown(display.data, display.metadata, digest, len(content))
        return shown

    def _let_go(self) -> None:
        """Keep the first and the latest of those that have not been cleared or replaced."""
        held = list(self._held.values())
        kept: set[Shown] = set()
        for order in (held, held[::-1]):
            room = self._budget // 4
            kept.update(shown for shown in order if (room := room - shown.size) >= 0)
        for shown in set(held) - kept:
            shown.data = {}
            del self._held[shown.digest]
        self._added = sum(shown.size for shown in kept)
