"""What one task has shown so far, built from its events."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from ..protocol import events
from ..protocol.events import BLAME, Failure, RankState
from ..protocol.ranks import Ranks, ranks_by_value
from .alignment import Aligned
from .cohorts import Cohorts, by_rank
from .curves import Curves
from .displays import Displays
from .fields import outline
from .folding import fold
from .mergedlog import MergedLog
from .merging import rows_of
from .outliers import Noise
from .rows import Row

_RANK_BUDGET = 450_000
_SMALLEST_RANK_BUDGET = 8_000
_CELL_BUDGET = 32 * _RANK_BUDGET
_MOST_UPDATES = 100


class Transcript:
    """Owns a task's logs and its ranks' states. The one thread that follows the task calls it."""

    def __init__(self, shown: Ranks | None = None) -> None:
        """With `shown`, only those ranks' output is kept."""
        self._shown = shown
        self.task = self.cell = 0
        self.kind = events.TaskKind.CELL
        self.is_script = False
        self.states: dict[int, RankState] = {}
        self._cohorts = Cohorts()
        self.logs = self._cohorts.logs
        self._merged, self._displays = MergedLog(self.logs), Displays()
        self._rank_budget, self._size = _RANK_BUDGET, 0
        self.curves = Curves()
        # By display id and rank, for a view to pass on to the output of earlier cells.
        self.updates: dict[str, dict[int, events.Display]] = {}
        self.failures: dict[int, Failure] = {}
        self.prompts: dict[int, events.Prompted] = {}
        self.stops: dict[int, events.DebuggerOpened] = {}
        self.results: dict[int, str] = {}
        self.notices: list[str] = []
        self.stuck: list[Row] = []
        self.quiet = ""  # where the ranks are, while they print nothing
        self.interrupted = self.can_resume = False
        # Whether the first interrupt was put off to the end of a step, and whether it still is.
        self.was_put_off = self.awaits_step = False
        self.recovering = False
        self.recovery_notes: tuple[str, ...] = ()
        self.revision = 0
        self._busy: Ranks | None = None

    def apply(self, event: events.Event) -> None:
        self.revision += 1
        self.quiet, self._busy = "", None
        match event:
            case events.Started():
                self.task, self.cell, self.kind = event.task, event.cell, event.kind
                self.is_script = event.is_script
                self.states.update(dict.fromkeys(sorted(event.ranks), RankState.RUNNING))
                shown = event.ranks if self._shown is None else event.ranks & self._shown
                self._cohorts.start(shown, self._rank_budget)
            case events.Notice():
                self.notices.append(event.text)
            case events.InterruptSent():
                self.interrupted, self.awaits_step = True, False
            case events.StoppingAtStep():
                self.was_put_off = self.awaits_step = True
            case events.Waiting():
                for rank in self.ranks_in(RankState.RUNNING, RankState.WAITING):
                    waits = rank in event.ranks
                    self.states[rank] = RankState.WAITING if waits else RankState.RUNNING
            case events.Stuck():
                self.stuck.append(Row(event.ranks, event.text))
            case events.Quiet():
                self.quiet = event.text
            case events.Recovering():
                self.recovering = True
            case events.Recovered():
                self.recovering = False
                if self.failures or self.stuck:  # to be shown under the tracebacks
                    self.recovery_notes = event.notes
                else:
                    self.notices += event.notes
            case events.Text() | events.Display() | events.Cleared():
                self._log(event)
            case _:
                if isinstance(event, events.Finished):
                    self.curves.write(event.ranks.intersection(self.logs), "\n")
                for rank in event.ranks:
                    self._apply_to(rank, event)

    def _log(self, event: events.Text | events.Display | events.Cleared) -> None:
        shown = self._displays.hold(event) if isinstance(event, events.Display) else None
        cohorts, ranks = self._cohorts, event.ranks.difference(self.stops)
        if isinstance(event, events.Text):
            self.curves.write(ranks if self._shown is None else ranks & self._shown, event.text)
        if isinstance(event, events.Display) and event.display_id:
            if event.update:
                self.updates.setdefault(event.display_id, {}).update(dict.fromkeys(ranks, event))
            if len(self.updates) > _MOST_UPDATES:
                del self.updates[next(iter(self.updates))]
            # An update changes its entry in place, so no copy of a log may share that.
            logs = [log for rank in ranks for log in cohorts.set_apart([rank])]
        else:
            logs = cohorts.set_apart(ranks)
        for log in logs:
            before, log.time = log.size, getattr(event, "time", log.time)
            match event:
                case events.Text():
                    log.write(event.text)
                case events.Display():
                    log.display(event, shown)
                case events.Cleared():
                    log.clear(event.wait)
            self._size += (log.size - before) * cohorts.sizes[log]  # as they may yet part
            while self._size > _CELL_BUDGET and self._rank_budget > _SMALLEST_RANK_BUDGET:
                self._share_out()

    def _share_out(self) -> None:
        """Ranks that print little leave their room to the others, since often only one logs."""
        sharers = self._cohorts.sizes
        largest = max(log.size for log in sharers)
        self._rank_budget = max(_SMALLEST_RANK_BUDGET, min(largest, self._rank_budget) * 3 // 4)
        for log in sharers:
            log.shrink(self._rank_budget)
        self._size = sum(log.size * count for log, count in sharers.items())

    def _apply_to(self, rank: int, event: events.Event) -> None:
        match event:
            case events.DebuggerOpened():
                self.stops[rank] = event
            case events.DebuggerClosed():
                self.stops.pop(rank, None)
                self._apply_to(rank, events.Answered())
            case events.Prompted() if self.states[rank].busy:
                self.states[rank], self.prompts[rank] = RankState.PAUSED, event
            case events.Answered() if self.prompts.pop(rank, None):
                self.states[rank] = RankState.RUNNING
            case events.Finished():
                self.prompts.pop(rank, None)
                self.stops.pop(rank, None)
                self.states[rank], self.results[rank] = event.state, event.result
                self.can_resume |= event.can_resume
                if event.failure:
                    self.failures[rank] = event.failure

    def ranks_in(self, *states: RankState) -> Ranks:
        return frozenset(rank for rank, state in self.states.items() if state in states)

    @property
    def busy(self) -> Ranks:
        if self._busy is None:
            self._busy = frozenset(rank for rank, state in self.states.items() if state.busy)
        return self._busy

    @property
    def ended(self) -> bool:
        return bool(self.states) and not self.busy and not self.recovering

    @property
    def has_output(self) -> bool:
        return any(log.is_used for log in self._cohorts.sizes)

    def rows(self, last: int | None = None) -> list[Row]:
        rows = self._merged.rows(self.busy, last) if self.has_output else []
        # Pictures that are redrawn come in the order of ranks, not in that of their drawing.
        runs = itertools.groupby(rows, lambda row: row.in_place and not row.is_widget)
        return [row for is_so, run in runs for row in (_in_order(run) if is_so else run)]

    def rows_in_place(self, ranks: Ranks | None = None) -> list[Row]:
        """The displays that are being updated or redrawn, each rank's first ones first."""
        logs = {rank: log for rank, log in self.logs.items() if rank in (ranks or self.logs)}
        groups: dict[int, Aligned] = {}
        for rank, entries in by_rank(logs, lambda log: list(log.in_place.values())).items():
            for at, entry in enumerate(entries):
                groups.setdefault(at, {})[rank] = entry
        return [row for group in groups.values() for row in rows_of(group, Noise())]

    def origins(self) -> list[tuple[int, str]]:
        """Where a NaN, an infinity or a failure began: a rank to look at, and a line."""
        found = [(min(origin.ranks), str(origin)) for origin in self.curves.origins()]
        for rank in self.root_causes_first()[:1]:
            is_cause = self.states[rank] in (RankState.FAILED, RankState.DEAD)
            if is_cause and (place := self.curves.places.get(rank)):
                found.append((rank, f"First failure: rank {rank}, after it printed {place}"))
        return found

    def root_causes_first(self) -> list[int]:
        """A death or an error explains the errors that follow it on other ranks."""
        return sorted(
            self.failures, key=lambda r: (BLAME.index(self.states[r]), self.failures[r].time, r)
        )

    @property
    def _release_is_explained(self) -> bool:
        others = self.failures.keys() - self.ranks_in(RankState.RELEASED)
        return bool(self.stuck or others or self.interrupted)

    def waits(self) -> list[Row]:
        """One line for ranks that were released from the same wait, in place of their errors."""
        rest = self.ranks_in(RankState.RELEASED).difference(*(row.ranks for row in self.stuck))
        explained = rest if self._release_is_explained else ()
        ranks_of = ranks_by_value({rank: self.failures[rank].summary for rank in explained})
        # Some ranks notice a death by themselves, in the same call as those that were released.
        rows = [
            Row(row.ranks.union(ranks_of.pop(row.text.partition("), ")[0] + ")", ())), row.text)
            for row in self.stuck
        ]
        return rows + [Row(frozenset(ranks), text) for text, ranks in ranks_of.items()]

    def tracebacks(self) -> list[Row]:
        """Each distinct failure once, the root cause first."""
        released = self.ranks_in(RankState.RELEASED) if self._release_is_explained else ()
        ordered = [rank for rank in self.root_causes_first() if rank not in released]
        alike: dict[Hashable, dict[int, str]] = {}
        for rank in ordered:
            failure = self.failures[rank]
            text = failure.traceback or failure.summary
            alike.setdefault((failure.lines, outline(text)), {})[rank] = text
        place = {rank: at for at, rank in enumerate(ordered)}
        rows = [row for texts in alike.values() for row in fold(texts, caution=None)]
        return sorted(rows, key=lambda row: min(place[rank] for rank in row.ranks))


def _in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: min(row.ranks))
