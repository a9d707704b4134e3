"""How a cell ended."""

from __future__ import annotations

from ...output.errors import error_report
from ...output.transcript import Transcript
from ...output.wording import CHECKING_GROUPS, after_a_loss, without_colour
from ...protocol.errors import SpmdError
from ...protocol.events import RESTARTED, RankState
from ...protocol.ranks import Ranks, name_ranks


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
    def __init__(self, message: str, transcript: Transcript, stacks: str = "") -> None:
        super().__init__(message)  # type: ignore[call-arg]
        self.result = CellResult(transcript)
        self.failures = {r: transcript.failures[r].summary for r in transcript.root_causes_first()}
        self._tracebacks = error_report(transcript, stacks)
        # For a plain Python program, whose own traceback prints notes.
        self.__notes__ = [without_colour(text) for text in self._tracebacks]

    def _render_traceback_(self) -> list[str]:
        return [*self._tracebacks, f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class CellError(_CellOutcome, SpmdError):
    """A cell failed on some rank. `failures` maps ranks to their errors, the root cause first."""


class CellInterrupted(_CellOutcome, KeyboardInterrupt):
    """A cell was interrupted. It has the attributes of `CellError`."""


def conclude(transcript: Transcript, stacks: str = "") -> CellResult:
    """The cell's result, unless it did not run to its end on every rank.

    `stacks` says where the ranks are that are still running it.
    """
    sentences = _verdict(transcript)
    if (busy := transcript.busy) and transcript.is_script:
        sentences.append(f"The script is being killed on {name_ranks(busy)}.")
    elif busy:
        sentences.append(
            f"In spite of the interrupt, the cell is still running on {name_ranks(busy)}. Wait for "
            "it, or run %spmd_restart for fresh ranks, without the variables."
        )
        if transcript.states.keys() - busy:
            sentences.append("Meanwhile the others run ranks= cells.")
    elif not transcript.ended:
        sentences.append(CHECKING_GROUPS)
    if not sentences:
        return CellResult(transcript)
    kind = CellInterrupted if _interrupted(transcript) or not transcript.ended else CellError
    raise kind(" ".join(sentences + _next_step(transcript)), transcript, stacks)


def failure_so_far(transcript: Transcript, reason: str = "", result: str = "") -> CellError:
    sentences = list(filter(None, [reason, *_verdict(transcript), result]))
    if transcript.busy:
        sentences.append(f"It is still running on {name_ranks(transcript.busy)}.")
    # With no traceback to stand under, what the healing found is among the notices.
    notices = "" if transcript.failures or transcript.stuck else "\n".join(transcript.notices)
    return CellError(" ".join(sentences + _next_step(transcript)), transcript, notices)


def _subject(transcript: Transcript) -> str:
    return "script" if transcript.is_script else "cell"


def _interrupted(transcript: Transcript) -> Ranks:
    also = [RankState.RELEASED] * transcript.interrupted
    return transcript.ranks_in(RankState.INTERRUPTED, *also)


def _verdict(transcript: Transcript) -> list[str]:
    sentences = [_failure(transcript)]
    if interrupted := _interrupted(transcript):
        sentences.append(
            f"The {_subject(transcript)} was interrupted on {name_ranks(interrupted)}."
        )
    if any(sentences) or not transcript.ended:
        return list(filter(None, sentences))
    if transcript.stuck:
        return [f"The ranks fell out of step: {transcript.stuck[0]}."]
    if (released := transcript.ranks_in(RankState.RELEASED)) and transcript.is_script:
        return [f"The script lost its connection on {name_ranks(released)}: a peer had ended."]
    if released:
        return [
            f"On {name_ranks(released)}, the cell used a process group whose connections are "
            "closed. After destroy_process_group(), call init_process_group(), and make any "
            "subgroup or mesh again, with the models that use it. Otherwise, run the cell again."
        ]
    return []


def _next_step(transcript: Transcript) -> list[str]:
    ordered = transcript.root_causes_first()
    if ordered and transcript.states[ordered[0]] is RankState.RELEASED and transcript.stuck:
        ordered = [rank for rank in ordered if rank in transcript.stuck[0].ranks] or ordered
    for first in ordered[:1]:
        # The user knows why an interrupted cell ended.
        blamed = (RankState.FAILED, *[RankState.RELEASED] * (not transcript.interrupted))
        if transcript.states[first] in blamed and transcript.failures[first].lines:
            return [f"Inspect it with %debug_rank {first}"]
    return []


def _failure(transcript: Transcript) -> str:
    failed, dead = transcript.ranks_in(RankState.FAILED), transcript.ranks_in(RankState.DEAD)
    if not (failed or dead):
        return ""
    first = transcript.root_causes_first()[0]
    cause = transcript.failures[first].summary.rstrip(".")
    stop = "" if cause.endswith("?") else "."
    if dead and cause == RESTARTED:
        return f"The ranks were restarted, which ended the {_subject(transcript)}."
    if dead:
        others = f" So did {name_ranks(dead - {first})}." if len(dead) > 1 else ""
        return f"Rank {first} died: it {cause}.{others} {after_a_loss(transcript.can_resume)}"
    where = f", first on rank {first}" if len(failed) > 1 else ""
    return f"The {_subject(transcript)} failed on {name_ranks(failed)}{where}: {cause}{stop}"
