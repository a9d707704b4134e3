"""The stacks of many ranks, as one report."""

from __future__ import annotations

from collections.abc import Mapping

from ..protocol.ranks import format_ranks, ranks_by_value

_GROUPS_SHOWN = 6


def group_stacks(stacks: Mapping[int, tuple[str, ...]]) -> str:
    """Equal stacks once: the commonest, then the rarest, which are most likely the cause."""
    groups = sorted(ranks_by_value(stacks).items(), key=lambda group: len(group[1]))
    groups = groups[-1:] + groups[:-1]
    lines = []
    for stack, ranks in groups[:_GROUPS_SHOWN]:
        odd = len(groups) == 2 and len(ranks) < len(groups[0][1])
        lines.append(f"[{format_ranks(ranks)}]" + (" the odd one out" if odd else ""))
        lines += (f"    {line}" for line in stack or ["not in a cell's code"])
    if rest := [rank for _, ranks in groups[_GROUPS_SHOWN:] for rank in ranks]:
        lines.append(f"[{format_ranks(rest)}] are elsewhere")
    return "\n".join(lines)
