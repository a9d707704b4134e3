"""Bounded parts of a transcript, for the widget and the saved cell."""

from __future__ import annotations

from ..output.transcript import Transcript
from ..output.wording import without_colour
from ..protocol.ranks import Ranks

_SMALLEST_SHARE = 2_000
_CUT = "\n… left out here; %spmd_output shows it all …\n"


def clip(text: str, limit: int) -> str:
    """The start and, twice as much of, the end."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit // 3], text[-(limit * 2 // 3) :]
    return (head.rpartition("\n")[0] or head) + _CUT + (tail.partition("\n")[2] or tail)


def rank_texts(transcript: Transcript, budget: int) -> list[tuple[Ranks, str]]:
    """Ranks with equal text share an item. If not all fit, failed and odd ranks are kept."""
    ranks_of: dict[str, list[int]] = {}
    for rank, log in transcript.logs.items():
        failure = transcript.failures.get(rank)
        parts = (log.text(), (failure.traceback or failure.summary) if failure else "")
        ranks_of.setdefault("\n".join(filter(None, parts)), []).append(rank)
    by_interest = sorted(
        ranks_of.items(), key=lambda item: (item[1][0] not in transcript.failures, len(item[1]))
    )
    share = max(_SMALLEST_SHARE, budget // max(1, len(ranks_of)))
    kept = []
    for text, ranks in by_interest:
        shown = without_colour(clip(text, share))
        budget -= len(shown) + 100
        if budget < -share:
            break
        kept.append((frozenset(ranks), shown))
    return sorted(kept, key=lambda item: min(item[0]))
