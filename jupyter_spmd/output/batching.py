"""Collecting a node's events for a moment, so that ranks that agree cost one event."""

from __future__ import annotations

from dataclasses import replace

from ..protocol.events import Display, Event, Text


class Batch:
    """Owns each rank's events since the last `take`. The agent's loop calls it."""

    def __init__(self) -> None:
        self._events: dict[int, list[Event]] = {}
        self.characters = 0

    def add(self, rank: int, event: Event) -> None:
        queue = self._events.setdefault(rank, [])
        if isinstance(event, Text):
            self.characters += len(event.text)
            if queue and isinstance(last := queue[-1], Text) and last.task == event.task:
                queue[-1] = Text(last.text + event.text, task=event.task)
                return
        elif isinstance(event, Display):
            self.characters += sum(len(each) for each in event.data.values() if type(each) is str)
        queue.append(event)

    def take(self) -> list[Event]:
        """Every event added since the last call, in each rank's order."""
        queues, self._events, self.characters = self._events, {}, 0
        merged = []
        for place in range(max(map(len, queues.values()), default=0)):
            pending = {rank: queue[place] for rank, queue in queues.items() if place < len(queue)}
            while pending:
                first = next(iter(pending.values()))
                ranks = frozenset(rank for rank, event in pending.items() if event == first)
                merged.append(replace(first, ranks=ranks))
                pending = {rank: event for rank, event in pending.items() if rank not in ranks}
        return merged
