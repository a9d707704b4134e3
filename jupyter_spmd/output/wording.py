"""Quantities as people read them, and sentences that both ends need."""

from __future__ import annotations

import json
import re

from ..protocol.snapshots import SnapshotInfo

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CUT = "\n… left out here; %spmd_output shows it all …\n"
CHECKING_GROUPS = (
    "The process groups are being checked and healed. That waits for threads that still "
    "communicate, such as an asynchronous checkpoint's, and for collectives that are running on "
    "a GPU, which a second interrupt aborts."
)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def duration(seconds: float) -> str:
    """The two largest units: `1 h 30 min`."""
    left, parts = round(seconds), list[str]()
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        amount, left = divmod(left, size)
        if amount or parts:
            parts.append(f"{amount} {unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0 s"


def size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def precise_size(nbytes: float) -> str:
    if nbytes >= 10 * 2**20:
        return size(int(nbytes))
    if nbytes >= 2**20:
        return f"{nbytes / 2**20:.1f} MiB"
    return f"{nbytes / 2**10:.0f} KiB" if nbytes >= 2**10 else f"{nbytes:.0f} B"


def precise_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s" if seconds < 60 else duration(seconds)
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def saved_size(text: str) -> int:
    """Its bytes in a notebook's file, where each of its lines is an indented JSON string."""
    written = json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace")
    return len(written) + 12 * len(text.splitlines())


def clip(text: str, limit: int) -> str:
    """The start and, twice as much of, the end: at most `limit` bytes when saved."""
    clipped, kept = text, len(text)
    while kept > 0 and (found := saved_size(clipped)) > limit:
        kept = min(kept * limit // found, kept * 19 // 20)
        head, tail = text[: kept // 3], text[len(text) - kept * 2 // 3 :]
        clipped = (head.rpartition("\n")[0] or head) + _CUT + (tail.partition("\n")[2] or tail)
    return clipped


def without_colour(text: str) -> str:
    return _ESCAPE.sub("", text)


def describe_snapshot(info: SnapshotInfo) -> str:
    """`step 9,120, taken 2 min ago`."""
    job = f" of job {info.job}" if info.job else ""
    return f"step {info.step:,}{job}, taken {duration(info.age)} ago"


def after_a_loss(can_resume: bool) -> str:
    """The way on from a dead rank or a GPU that has failed."""
    if can_resume:
        return "%spmd_resume goes on from the last snapshot, and %spmd_restart gives fresh ranks."
    return "%spmd_restart gives fresh ranks. With %spmd_keep, training state outlasts such a loss."
