"""What a rank has started on its groups and has not finished, oldest first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...messages.recovery import History, Operation
from . import flight_recorder
from .op_counters import GroupTracker


@dataclass(frozen=True)
class Backlog:
    unfinished: tuple[Operation, ...] = ()  # the oldest of each channel, peer and direction
    next_up: tuple[Operation, ...] = ()  # of those on the GPU, the first collective or batch
    queued_at: tuple[int, ...] = ()  # when each of those on the GPU was started, in nanoseconds
    histories: tuple[History, ...] = ()


def read(
    trackers: Sequence[GroupTracker],
    since_ns: int,
    rebuilt_at: Mapping[str, int],
    stepped_at_ns: int,
) -> Backlog:
    """It takes up to 0.1 s, and asks CUDA about events, so it is not for every probe."""
    kinds = {tracker.kind for tracker in trackers}
    try:
        recorded = {kind: flight_recorder.read(kind.recorded(), since_ns) for kind in kinds}
    except RuntimeError:  # CUDA has failed, which the counters report
        return Backlog()
    found: list[tuple[int, Operation, bool]] = []
    histories = []
    for tracker in trackers:
        entries = recorded[tracker.kind].get(tracker.group_name, [])
        entries = [e for e in entries if e.created_ns > rebuilt_at.get(tracker.group_name, 0)]
        is_queued = tracker.kind.is_queued
        if oldest := flight_recorder.oldest_unfinished(entries):
            operation = Operation(tracker.channel, oldest.number, oldest.kind)
            found.append((oldest.created_ns, operation, is_queued))
        if entries and is_queued:
            histories.append(flight_recorder.history(tracker.channel, entries, stepped_at_ns))
        elif oldest:  # gloo never finishes collectives that differ
            histories.append(History(tracker.channel, oldest.number, (oldest.kind,)))
        waiting = [message for message in reversed(tracker.in_flight) if not message.is_finished]
        firsts = {(each.operation.kind, each.operation.peer): each for each in waiting}
        found += ((each.created_ns, each.operation, True) for each in firsts.values())
    found.sort(key=lambda each: each[0])
    queued = [(created, operation) for created, operation, is_queued in found if is_queued]
    return Backlog(
        tuple(operation for _, operation, _ in found),
        tuple(operation for created, operation in queued if created == queued[0][0]),
        tuple(created for created, _ in queued),
        tuple(histories),
    )
