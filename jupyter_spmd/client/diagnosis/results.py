"""What a diff and a profile return, and their plain text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...output.wording import count, precise_size, precise_time
from ...protocol.findings import Finding, Mesh, RankProfile
from ...protocol.ranks import Ranks, format_ranks, name_ranks

FINDINGS_SHOWN = 8
_MOST_ROWS = 32
_BAR_WIDTH = 20


@dataclass(frozen=True)
class Diff:
    """`findings` has the first or largest first, and is empty if nothing differs.

    Of `total` findings it holds at most 1,000. `compared` counts tensors and other values, and
    `notes` say what was not compared, or may differ.
    """

    findings: tuple[Finding, ...]
    total: int
    compared: int
    notes: tuple[str, ...]
    ranks: Ranks
    _mesh: Mesh | None = field(default=None, repr=False)
    _all_well: str = field(default="", repr=False)

    @property
    def _verdict(self) -> str:
        if more := max(0, self.total - FINDINGS_SHOWN):
            return f"… and {more:,} more."
        if self.findings:
            return ""
        if not self.compared:
            return f"Nothing could be compared on {name_ranks(self.ranks)}."
        return f"{self._all_well}, in {count(self.compared, 'value')} on {name_ranks(self.ranks)}."

    def __str__(self) -> str:
        shown = map(str, self.findings[:FINDINGS_SHOWN])
        return "\n".join(filter(None, (*shown, self._verdict, *self.notes)))


@dataclass(frozen=True)
class Profile:
    """`findings` name the ranks that hold the others up, or whose memory grows.

    `step_time` is in seconds, if steps were taken. `trace` is the file, which has `traced` ranks.
    """

    ranks: tuple[RankProfile, ...]
    findings: tuple[Finding, ...]
    seconds: float
    step_time: float | None
    trace: Path | None = None
    traced: Ranks = frozenset()

    @property
    def _heading(self) -> str:
        steps = f", at {precise_time(self.step_time)} a step" if self.step_time else ""
        ranks = name_ranks(each.rank for each in self.ranks)
        return f"{precise_time(self.seconds)} on {ranks}{steps}." if self.ranks else ""

    @property
    def _verdict(self) -> str:
        if self.seconds < 0.65:
            return "That was too short to tell which rank is slow, which takes about a second."
        if self.findings:
            return ""
        if all(each.waiting > 0.5 for each in self.ranks):
            return "These ranks mostly wait: for the network, or for ranks that were left out."
        if len(self.ranks) == 1:
            return "No memory keeps growing."
        return "No rank holds the others up, and no memory keeps growing."

    @property
    def _on_trace(self) -> str:
        if not self.trace:
            return ""
        left_out = {each.rank for each in self.ranks} - self.traced
        why = " All ranks would be too many to open. Choose others with ranks=." * bool(left_out)
        ranks = name_ranks(self.traced)
        return f"{self.trace} has the trace of {ranks}, for https://ui.perfetto.dev.{why}"

    def _rows(self) -> list[tuple[Ranks, RankProfile]]:
        """Among many, the ranks that are not in a finding share the row of their median one."""
        named = {rank for each in self.findings for rank in sorted(each.ranks)[: _MOST_ROWS // 4]}
        is_few = len(self.ranks) <= _MOST_ROWS
        own = [each for each in self.ranks if is_few or each.rank in named][:_MOST_ROWS]
        rows = [(frozenset({each.rank}), each) for each in own]
        if rest := sorted(set(self.ranks) - set(own), key=lambda each: each.waiting):
            rows.append((frozenset(each.rank for each in rest), rest[len(rest) // 2]))
        return rows

    def __str__(self) -> str:
        table = [("rank", "", "# computing", ". waiting", "= loading", "memory", "busiest line")]
        for ranks, each in self._rows():
            shares = (each.computing, each.waiting, each.loading)
            percents = (f"{share:.0%}" for share in shares)
            row = (format_ranks(ranks), _bar(shares), *percents, memory_of(each), each.busiest)
            table.append(row)  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        said = (*map(str, self.findings), self._verdict, self._heading)
        return "\n".join(filter(None, (*said, *lines * bool(self.ranks), self._on_trace)))


def memory_of(rank: RankProfile) -> str:
    sizes = [("", rank.memory, rank.memory_growth)]
    sizes += [("GPU ", rank.gpu_memory, rank.gpu_memory_growth)] * bool(rank.gpu_memory)
    return ", ".join(
        f"{kind}{precise_size(size)}" + f" +{precise_size(growth)}/s" * bool(growth)
        for kind, size, growth in sizes
    )


def _bar(shares: Sequence[float]) -> str:
    ends = [round(sum(shares[:at]) * _BAR_WIDTH) for at in range(len(shares) + 1)]
    return "".join(sign * (b - a) for sign, a, b in zip("#.=", ends, ends[1:], strict=False))
