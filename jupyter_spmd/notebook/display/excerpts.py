"""Bounded parts of a transcript, for the widget and the saved cell."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from ...output.cohorts import by_rank
from ...output.ranklog import RankLog
from ...output.rows import Row
from ...output.transcript import Transcript
from ...output.wording import clip, saved_size, without_colour
from ...protocol.events import RankState
from ...protocol.ranks import Ranks, format_ranks, ranks_by_value

_SMALLEST_SHARE = 2_000


def odd_ranks(rows: Iterable[Row], world: int) -> Ranks:
    """Once a NaN has spread to most ranks, it no longer sets any apart."""
    return frozenset().union(*{r.ranks for r in rows if r.odd and 2 * len(r.ranks) <= world})


def rank_texts(
    transcript: Transcript,
    budget: int,
    odd: Ranks,
    wanted: Collection[int] = (),
    size: Callable[[str], int] = saved_size,
) -> list[tuple[Ranks, str]]:
    """Ranks with equal text share an item. If not all fit: wanted, failed, odd, then rare ones."""
    failed = transcript.ranks_in(RankState.FAILED, RankState.DEAD)
    texts = by_rank(transcript.logs, RankLog.text)
    for rank in texts.keys() & transcript.failures:
        failure = transcript.failures[rank]
        texts[rank] = "\n".join(filter(None, (texts[rank], failure.traceback or failure.summary)))
    ranks_of = ranks_by_value(texts)

    def interest(text: str) -> tuple[bool | int, ...]:
        ranks = set(ranks_of[text])
        return *(ranks.isdisjoint(these) for these in (wanted, failed, odd)), len(ranks)

    share = max(_SMALLEST_SHARE, budget // max(1, len(ranks_of)) * 9 // 10)
    kept = []
    for text in sorted(ranks_of, key=interest):
        ranks = frozenset(ranks_of[text])
        limit = share if ranks.isdisjoint(wanted) else max(share, budget // 3)
        shown = clip(without_colour(text), limit)
        if (cost := size(shown) + len(format_ranks(ranks))) > budget:
            shown = clip(shown, budget // 8)  # in HTML, a character can be several
            cost = size(shown) + len(format_ranks(ranks))
        if (budget := budget - cost) < 0:
            break
        kept.append((ranks, shown))
        if budget < _SMALLEST_SHARE:
            break
    return sorted(kept, key=lambda item: min(item[0]))
