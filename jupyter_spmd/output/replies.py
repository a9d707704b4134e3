"""What many ranks answered to one debugger command."""

from __future__ import annotations

from collections.abc import Mapping

from ..protocol.ranks import format_ranks, ranks_by_value
from .merging import merge
from .ranklog import RankLog

_MOST_VERSIONS = 16


def group_replies(logs: Mapping[int, RankLog]) -> str:
    """Equal replies once, the commonest first. Ranges would hide which rank is the odd one."""
    ranks_of = ranks_by_value({rank: log.text().rstrip("\n") for rank, log in logs.items()})
    if len(ranks_of) > _MOST_VERSIONS:
        return "\n".join(map(str, merge(logs)))
    groups = sorted(ranks_of.items(), key=lambda group: -len(group[1]))
    labels = [f"[{format_ranks(ranks)}]" for _, ranks in groups]
    width = max(map(len, labels), default=0)
    return "\n".join(
        f"{label}\n{text}" if "\n" in text else f"{label:<{width}} {text}"
        for label, (text, _) in zip(labels, groups, strict=True)
        if text
    )
