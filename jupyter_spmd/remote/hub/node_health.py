"""Naming a node that has stopped answering, minutes before SLURM would."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...output.wording import duration
from ...protocol.events import Notice
from .tasks import TaskRecord

_SILENT_AFTER_S = 20
_MAX_NAMED = 8


class NodeHealth:
    """Owns the time of each agent's oldest unanswered ping. On the hub's loop."""

    def __init__(self, agents: Mapping[bytes, int], names: Sequence[str]) -> None:
        self._agents, self._names = agents, names
        self._unanswered: dict[bytes, float] = {}  # since when
        self._asked_at = time.monotonic()
        self._told: dict[int, frozenset[int]] = {}  # by task, the nodes that it knows to be silent

    def note_asked(self, agents: Iterable[bytes]) -> None:
        asked_at, self._asked_at = self._asked_at, time.monotonic()
        if self._asked_at - asked_at > _SILENT_AFTER_S / 2:  # the whole job was suspended
            self._unanswered.clear()
        for peer in agents:
            self._unanswered.setdefault(peer, time.monotonic())

    def note_heard(self, peer: bytes) -> None:
        self._unanswered.pop(peer, None)

    @property
    def nodes(self) -> frozenset[int]:
        long_ago = time.monotonic() - _SILENT_AFTER_S
        silent = (peer for peer, since in self._unanswered.items() if since < long_ago)
        return frozenset(self._agents[peer] for peer in silent if peer in self._agents)

    def news_for(self, tasks: Sequence[TaskRecord]) -> Iterator[Notice]:
        silent, told = self.nodes, self._told
        self._told = {task.number: silent for task in tasks}
        for task in tasks:
            known = told.get(task.number, frozenset())
            if new := silent - known:
                text = (
                    f"No answer from {self._list(new)} for {duration(_SILENT_AFTER_S)}, which may "
                    "be a node failure. Nothing was stopped. To go on with the other nodes, use "
                    "%spmd_resume for a snapshot of %spmd_keep, or `%spmd_restart nodes=N`."
                )
                yield Notice(text, task=task.number)
            if back := (known - silent).intersection(self._agents.values()):
                yield Notice(f"Heard from {self._list(back)} again.", task=task.number)

    def _list(self, nodes: frozenset[int]) -> str:
        names = ",".join(self._names[node] for node in sorted(nodes)[:_MAX_NAMED])
        return names + (f" and {len(nodes) - _MAX_NAMED} more" if len(nodes) > _MAX_NAMED else "")
