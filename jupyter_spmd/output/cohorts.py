"""Ranks that have printed the same so far share one log, so that they cost what one does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from .ranklog import RankLog

_Value = TypeVar("_Value")


class Cohorts:
    """Owns a transcript's logs, and knows how many ranks share each."""

    def __init__(self) -> None:
        self.logs: dict[int, RankLog] = {}
        self.sizes: dict[RankLog, int] = {}  # how many ranks have each log

    def start(self, ranks: Iterable[int], budget: int) -> None:
        self.logs.update(dict.fromkeys(sorted(ranks), RankLog(budget)))
        self.sizes = {log: len(members) for log, members in self._members(self.logs).items()}

    def set_apart(self, ranks: Iterable[int]) -> list[RankLog]:
        """The logs of these ranks, which from now on no other rank has."""
        logs = []
        for log, members in self._members(ranks).items():
            if len(members) < self.sizes[log]:
                self.sizes[log] -= len(members)
                log = log.copy()
                self.sizes[log] = len(members)
                self.logs.update(dict.fromkeys(members, log))
            logs.append(log)
        return logs

    def _members(self, ranks: Iterable[int]) -> dict[RankLog, list[int]]:
        members: dict[RankLog, list[int]] = {}
        for rank in ranks:
            if log := self.logs.get(rank):
                members.setdefault(log, []).append(rank)
        return members


def by_rank(logs: Mapping[int, RankLog], read: Callable[[RankLog], _Value]) -> dict[int, _Value]:
    """Reads each log once."""
    values = {log: read(log) for log in set(logs.values())}
    return {rank: values[log] for rank, log in logs.items()}
