"""%debug_rank and `jupyter spmd debug`: joining a rank to debug it, and leaving it unharmed."""

from __future__ import annotations

import contextlib

from ...output.transcript import Transcript
from ...output.wording import after_a_loss
from ...protocol import messages
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.events import TaskKind, read_events
from ...protocol.ranks import name_ranks
from ..connection.requests import HubConnection, LinkLost
from ..ui import frontend
from .follower import Follower


class _Session(Follower):
    """Follows a task for a debugger that has joined it. An interrupt ends a command, or leaves."""

    attached, can_leave = True, False

    def on_interrupt(self) -> None:
        debugger = self.prompter.debugger
        debugger.halt() if debugger.is_busy and len(self.interrupts) == 1 else debugger.leave()

    def _read(self, prompt: str, secret: bool) -> str:
        self.interrupts, self._handled = [], 0  # any earlier one has ended only a command
        return super()._read(prompt, secret)

    def is_done(self) -> bool:
        if self.transcript.kind is TaskKind.DEBUG:  # or the next cell would find the ranks busy
            return self.transcript.ended
        return not self.prompter.debugger.held

    def begin(self, reply: messages.Debugging) -> None:
        transcript = self.transcript
        stopped = frozenset(transcript.stops.keys() & transcript.prompts.keys())
        granted = self._connection.call(messages.Claim(stopped), messages.Claim).ranks
        if reply.rank not in granted:
            raise SpmdError(f"Rank {reply.rank} did not get to a prompt. See %spmd_status.")
        self.prompter.debugger.take(granted, reply.rank)
        self.follow(messages.Follow(reply.task, reply.position))


def debug(connection: HubConnection, rank: int | None) -> None:
    transcript = Transcript(shown=frozenset())
    session = _Session(connection, frontend.View(), transcript)
    try:
        with connection.exchange() as exchange:
            exchange.send(messages.Debug(rank, connection.ui.frontend.cell_number()))
            reply, _, summary = exchange.receive()
        assert isinstance(reply, messages.Debugging)
        for event in read_events(summary.splitlines(), [reply.task]):
            transcript.apply(event)
        session.begin(reply)
    except KeyboardInterrupt:
        if not connection.is_up:
            raise Interrupted(
                "Left the debugger. The rank goes on once the link is back."
            ) from None
        raise Interrupted("The debugger was not opened, and no rank was stopped.") from None
    finally:
        with contextlib.suppress(LinkLost):
            connection.send(messages.Leave())
    session.prompter.debugger.flush()
    if dead := session.prompter.debugger.dead:
        way_on = after_a_loss(transcript.can_resume)
        raise SpmdError(f"With {name_ranks(dead)} dead, no cell runs on all ranks. {way_on}")
    if session.prompter.had_no_input:
        raise SpmdError(
            "The debugger needs a prompt, and this front end cannot show one. "
            "Run the cell in JupyterLab, Notebook or VS Code."
        )
    if transcript.kind is TaskKind.CELL and transcript.interrupted:
        print(f"Left the debugger. Cell {transcript.cell} was interrupted.")
    elif transcript.kind is TaskKind.CELL and transcript.states[reply.rank].busy:
        print(f"Left the debugger. Cell {transcript.cell} is still running.")
    elif session.interrupts:
        print("Left the debugger.")
