"""What a cell that went wrong shows under its log."""

from __future__ import annotations

from collections.abc import Hashable

from ..protocol.events import RankState
from ..protocol.ranks import format_ranks, name_ranks
from .fields import outline
from .folding import fold
from .rows import Row
from .transcript import Transcript
from .wording import clip, saved_size

REPORT_BYTES = 260_000  # in a saved notebook, at most
_TRACEBACKS_BYTES = 130_000
_SUMMARIES_BYTES = 80_000
_AFTERMATH_BYTES = 30_000
_MOST_IN_FULL = 8


def error_report(transcript: Transcript, stacks: str) -> list[str]:
    """The first distinct tracebacks in full, a line for each other error, and who waited."""
    rows = transcript.tracebacks()
    interrupted = transcript.ranks_in(RankState.INTERRUPTED)
    # An interrupt finds every rank of a working loop somewhere else, and that is no news.
    scattered = sorted((r for r in rows if r.ranks <= interrupted), key=lambda r: -len(r.ranks))
    brief = set().union(*(row.ranks for row in scattered[1:] if len(scattered) > 2))
    report, room = list[str](), _TRACEBACKS_BYTES
    for row in rows:
        if not row.ranks <= brief and len(report) < _MOST_IN_FULL:
            text = _labelled(row) if report else clip(_labelled(row), room)
            if saved_size(text) <= room:
                report.append(text + "\n")
                room -= saved_size(text)
                continue
        brief |= row.ranks
    return report + _summaries(transcript, brief) + _aftermath(transcript, stacks)


def _summaries(transcript: Transcript, ranks: set[int]) -> list[str]:
    alike: dict[Hashable, dict[int, str]] = {}
    for rank in filter(ranks.__contains__, transcript.root_causes_first()):
        summary, where = transcript.failures[rank].summary, transcript.failures[rank].where
        alike.setdefault((outline(summary), where), {})[rank] = f"{summary} {where}".rstrip()
    lines, room, unlisted = [], _SUMMARIES_BYTES, list[int]()
    for row in (row for texts in alike.values() for row in fold(texts, caution=None)):
        if (room := room - saved_size(line := _labelled(row))) >= 0:
            lines.append(line)
        else:
            unlisted += row.ranks
    more = f", and the errors of {name_ranks(unlisted)}" if unlisted else ""
    last = f"%spmd_output ranks=N shows these tracebacks{more}.\n"
    return ["\n".join([*lines, last])] if ranks else []


def _aftermath(transcript: Transcript, stacks: str) -> list[str]:
    waits = transcript.waits()
    lines = list(map(_labelled, waits[:_MOST_IN_FULL]))
    if rest := [rank for row in waits[_MOST_IN_FULL:] for rank in row.ranks]:
        lines.append(f"\x1b[1m[{format_ranks(rest)}]\x1b[0m waited elsewhere")
    lines += filter(None, (stacks, *transcript.recovery_notes))
    return [clip("\n".join(lines), _AFTERMATH_BYTES) + "\n"] if lines else []


def _labelled(row: Row) -> str:
    return f"\x1b[1m{row.label}\x1b[0m {row.text}"
