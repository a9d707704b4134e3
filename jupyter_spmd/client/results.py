"""How a cell ended."""

from __future__ import annotations

from ..output.transcript import Transcript
from ..output.wording import without_colour
from ..protocol.errors import SpmdError
from ..protocol.events import RankState
from ..protocol.ranks import name_ranks

_MAX_TRACEBACKS = 8
_MAX_TRACEBACK_CHARS = 200_000


class CellResult:
    """What a cell printed. Of a very long output it holds the start and the end."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript

    @property
    def merged(self) -> str:
        """The log as the notebook shows it."""
        return "\n".join(map(str, self._transcript.rows()))

    @property
    def by_rank(self) -> dict[int, str]:
        """Each rank's own lines."""
        return {rank: log.text() for rank, log in self._transcript.logs.items()}


class _CellOutcome:
    def __init__(self, message: str, transcript: Transcript) -> None:
        super().__init__(message)  # type: ignore[call-arg]
        self.result = CellResult(transcript)
        self.failures = {r: transcript.failures[r].summary for r in transcript.root_causes_first()}
        self._tracebacks = _tracebacks(transcript)
        # For a plain Python program, whose own traceback prints notes.
        self.__notes__ = [without_colour(text) for text in self._tracebacks]

    def _render_traceback_(self) -> list[str]:
        return [*self._tracebacks, f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class CellError(_CellOutcome, SpmdError):
    """A cell failed on some rank. `failures` maps ranks to their errors, the root cause first."""


class CellInterrupted(_CellOutcome, KeyboardInterrupt):
    """A cell was interrupted. It has the attributes of `CellError`."""


def conclude(transcript: Transcript) -> CellResult:
    """The cell's result, unless it did not run to its end on every rank."""
    failed, dead = transcript.ranks_in(RankState.FAILED), transcript.ranks_in(RankState.DEAD)
    sentences = []
    if failed or dead:
        first = transcript.root_causes_first()[0]
        cause = transcript.failures[first].summary.rstrip(".")
        if dead:
            others = f" So did {name_ranks(dead - {first})}." if len(dead) > 1 else ""
            sentences.append(f"Rank {first} died: it {cause}.{others}")
        else:
            where = f", first on rank {first}" if len(failed) > 1 else ""
            sentences.append(f"The cell failed on {name_ranks(failed)}{where}: {cause}.")
    if interrupted := transcript.ranks_in(RankState.INTERRUPTED):
        sentences.append(f"The cell was interrupted on {name_ranks(interrupted)}.")
    if not transcript.ended:
        busy = name_ranks(transcript.busy) if transcript.busy else "the ranks"
        sentences.append(
            f"The cell was interrupted, but is still running on {busy}; %spmd_status shows where."
        )
    debuggable = [
        r for r in transcript.root_causes_first() if r in failed and transcript.failures[r].lines
    ]
    if debuggable and not dead:
        sentences.append(f"Inspect it with %debug_rank {debuggable[0]}")
    if interrupted or not transcript.ended:
        raise CellInterrupted(" ".join(sentences), transcript)
    if sentences:
        raise CellError(" ".join(sentences), transcript)
    return CellResult(transcript)


def _tracebacks(transcript: Transcript) -> list[str]:
    rows, shown, room = transcript.tracebacks(), list[str](), _MAX_TRACEBACK_CHARS
    while rows and len(shown) < _MAX_TRACEBACKS and len(rows[0].text) <= room:
        row = rows.pop(0)
        room -= len(row.text)
        shown.append(f"\x1b[1m{row.label}\x1b[0m {row.text}\n")
    if rows:
        rest = name_ranks(rank for row in rows for rank in row.ranks)
        shown.append(f"%spmd_output ranks=N shows the other tracebacks, of {rest}.\n")
    return shown
