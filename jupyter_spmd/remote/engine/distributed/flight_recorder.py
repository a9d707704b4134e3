"""Reading torch's Flight Recorder: which collectives a rank has started, and which have ended."""

from __future__ import annotations

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...messages.recovery import History

_IN_BRIEF = 64  # collectives of a group, since each cell that communicates reports these
_KINDS = {  # by how torch's various names for them begin
    "all_reduce_barrier": "barrier",
    "allreduce": "all_reduce",
    "all_gather": "all_gather",
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "alltoall": "all_to_all",
    "gather": "gather",
    "coalesced": "a collective",
}
_BYTES = {"Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8, "Double": 8}


class Entry(NamedTuple):
    number: int
    kind: str
    call: str  # what has to be the same on all ranks, if that is known
    created_ns: int
    is_finished: bool


def read(dump: bytes, since_ns: int) -> dict[str, list[Entry]]:
    """The collectives of each group, by its name. Groups from before `since_ns` had those too."""
    groups: dict[str, dict[int, Entry]] = defaultdict(dict)
    in_batch: set[str] = set()
    for record in json.loads(dump).get("entries", ()):
        group, name = record["process_group"][0], record["profiling_name"].partition(":")[2]
        ends_batch = group in in_batch and name == "coalesced"
        (in_batch.add if record.get("is_p2p") else in_batch.discard)(group)
        if record["time_created_ns"] > since_ns and group not in in_batch and not ends_batch:
            # Of a coalesced call's entries, only the last is ever marked as finished.
            groups[group][record["collective_seq_id"]] = _entry(record, name.strip("_").lower())
    return {group: list(entries.values()) for group, entries in groups.items()}


def _entry(record: Mapping[str, Any], name: str) -> Entry:
    kind = next((kind for start, kind in _KINDS.items() if name.startswith(start)), name)
    is_finished = bool(record.get("retired")) or record.get("state") == "completed"
    call = "" if "coalesced" in name else kind + _size(record, kind)
    return Entry(record["collective_seq_id"], kind, call, record["time_created_ns"], is_finished)


def _size(record: Mapping[str, Any], kind: str) -> str:
    """In the other kinds, each rank may have a size of its own."""
    side = "output" if kind == "all_gather" else "input"
    count = sum(map(math.prod, record.get(f"{side}_sizes", ())))
    dtype = next(iter(record.get(f"{side}_dtypes", ())), "")
    if kind in ("all_reduce", "reduce", "reduce_scatter"):
        return f" of {count} {dtype}"
    return (
        f" of {count * _BYTES.get(dtype, 1)} bytes" if kind in ("broadcast", "all_gather") else ""
    )


def oldest_unfinished(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in entries if not entry.is_finished), None)


def history(channel: str, entries: list[Entry], stepped_at_ns: int) -> History:
    calls = {entry.number: entry.call for entry in entries}
    numbers = range(min(calls), max(calls) + 1)
    followed = (entry.number for entry in entries if entry.created_ns <= stepped_at_ns)
    listed = tuple(calls.get(number, "") for number in numbers)
    return History(channel, numbers.start, listed, max(followed, default=0))


def in_brief(whole: History) -> History:
    """Enough for the hub to tell whether it has to ask for the whole."""
    end, calls = whole.first + len(whole.calls), whole.calls[-_IN_BRIEF:]
    digest = whole.first, end - 1, zlib.crc32("\n".join(whole.calls).encode())
    return replace(whole, first=end - len(calls), calls=calls, digest=digest)
