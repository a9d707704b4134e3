"""Running a cell to its end, or while the notebook does something else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...output.transcript import Transcript
from ...protocol import messages
from ...protocol.errors import EarlierFailure, Interrupted
from ...protocol.events import RankState
from ...protocol.ranks import Ranks, name_ranks
from ..connection.requests import HubConnection
from ..ui.frontend import View
from .follower import Follower, replay
from .pausing import between_steps
from .results import CellError, CellInterrupted, CellResult, conclude, failure_so_far

_OUT_OF_STEP = (
    "To free the ranks that waited, the loop was stopped between two steps. Its state is whole: "
    "run its cell again."
)


class _Watcher(Follower):
    """The user's interrupt ends the watching, and not the cell."""

    how_to_stop = "%spmd_interrupt stops the cell."

    def on_interrupt(self) -> None:
        pass

    def is_done(self) -> bool:
        return bool(self.interrupts) or super().is_done()


def finish(
    connection: HubConnection,
    run: messages.Run,
    view: View,
    at_end: Callable[[Transcript], None] = lambda _: None,
) -> CellResult:
    follower = Follower(connection, view)
    at_end(transcript := follower.follow(run))
    if not transcript.ended:
        stacks = connection.call(messages.GetStatus(), messages.StatusReport).stacks
        return conclude(transcript, stacks)
    result = conclude(transcript)
    if follower.has_unsent_interrupt:  # or a loop over short cells could not be stopped
        raise CellInterrupted("The ranks had already finished when the interrupt came.", transcript)
    return result


class _Visitor(Follower):
    can_leave = False  # the loop would stay paused


def visit(connection: HubConnection, run: messages.Run, view: View, quiet: bool) -> CellResult:
    """Run it between two steps. If `run` is for ranks beyond the loop's, those are left out."""
    with between_steps(connection, run.ranks) as paused:
        if not paused.ranks:
            return finish(connection, run, view)
        ranks = run.ranks & paused.ranks
        transcript = _Visitor(connection, view).follow(replace(run, ranks=ranks))
    if transcript.ranks_in(RankState.DEAD):
        raise failure_so_far(transcript)
    if transcript.ranks_in(RankState.RELEASED):
        for task in paused.tasks:  # the loop ends too, and is told the cause
            host = _Watcher(connection, View()).follow(messages.Follow(task))
            connection.send(messages.Acknowledge(task))
            transcript.stuck += host.stuck
            transcript.recovery_notes += host.recovery_notes
        raise failure_so_far(transcript, result=_OUT_OF_STEP)
    if transcript.ranks_in(RankState.DONE) != ranks:
        goes_on = "waits for it" if transcript.busy else "runs on"
        result = f"That was after step {paused.step:,}. The loop {goes_on}."
        raise failure_so_far(transcript, result=result)
    if not quiet:
        print(f"Ran after step {paused.step:,} on {name_ranks(ranks)}.")
    return CellResult(transcript)


def begin(connection: HubConnection, run: messages.Run, quiet: bool) -> None:
    cell = connection.call(run, messages.Begun).cell
    if not quiet:
        print(
            f"Cell {cell} is running on {name_ranks(run.ranks)}. %spmd_output follows "
            "it, %debug_rank N stops a rank, and %spmd_interrupt ends it."
        )


def watch(connection: HubConnection, task: int, view: View, shown: Ranks) -> CellResult:
    transcript = _Watcher(connection, view, Transcript(shown)).follow(messages.Follow(task))
    if not transcript.ended:
        raise Interrupted("No longer following. The cell runs on; %spmd_interrupt interrupts it.")
    connection.send(messages.Acknowledge(task))
    return conclude(transcript)


def see_stopped(connection: HubConnection, task: int, view: View) -> str:
    """Wait for the end of a cell that has been interrupted. Returns how that went."""
    follower = Follower(connection, view)
    follower.note_interrupt(passed_on=True)
    transcript = follower.follow(messages.Follow(task))
    if not transcript.ended:
        conclude(transcript, connection.call(messages.GetStatus(), messages.StatusReport).stacks)
    connection.send(messages.Acknowledge(task))
    if transcript.ranks_in(RankState.FAILED, RankState.DEAD):
        conclude(transcript)
    outcome = "was interrupted" if transcript.interrupted else "had just ended"
    return "\n".join((*transcript.recovery_notes, f"Cell {transcript.cell} {outcome}."))


@contextlib.contextmanager
def earlier_failures(connection: HubConnection) -> Iterator[None]:
    try:
        yield
    except EarlierFailure as refusal:
        raise _earlier_failure(connection, refusal.task, str(refusal)) from None


def _earlier_failure(connection: HubConnection, task: int, reason: str) -> CellError:
    """The error for a cell that was refused, so that a background cell's frames would stay."""
    transcript = Transcript()
    for event in replay(connection, task):
        transcript.apply(event)
    if transcript.recovering:
        transcript = _Watcher(connection, View()).follow(messages.Follow(task))
    return failure_so_far(transcript, reason)
