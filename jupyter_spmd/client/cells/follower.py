"""Following a task: its output, its prompts, and the user's interrupts."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from ...output.transcript import Transcript
from ...protocol import messages
from ...protocol.codec import Frame, Message
from ...protocol.errors import Interrupted
from ...protocol.events import Event, Notice, RankState, TaskKind, read_events
from ..connection.requests import HubConnection, LinkLost
from ..ui.frontend import View
from ..ui.interrupts import interrupts_call, interrupts_raise
from .hints import Hints
from .prompts import Prompter

_TICK_S = 0.1
_GIVE_UP_GRACE_S = 1.0  # so that a double click on the stop button does not abandon a cell


def replay(connection: HubConnection, task: int) -> Iterator[Event]:
    """The events of a task so far."""
    with connection.exchange() as exchange:
        exchange.send(messages.Follow(task))
        while True:
            page, events = _read_page(exchange.receive())
            yield from events
            if page.caught_up:
                return
            if page.last:
                exchange.send(messages.Follow(task, page.position))


def _read_page(frame: Frame) -> tuple[messages.Page, list[Event]]:
    page = frame.message
    assert isinstance(page, messages.Page)
    return page, list(read_events(frame.payload.splitlines(), [page.task]))


class Follower:
    """Follows a task to its end, and passes the user's interrupt on to it."""

    attached, can_leave = False, True
    how_to_stop = "Interrupt to stop the cell."

    def __init__(
        self, connection: HubConnection, view: View, transcript: Transcript | None = None
    ) -> None:
        self._connection, self._view = connection, view
        self.transcript = transcript or Transcript()
        self.prompter = Prompter(connection, self.transcript, self._read, self.attached)
        self.interrupts: list[float] = []
        self._hints = Hints(self.transcript, self.how_to_stop)
        self._handled = self._position = 0
        self._interrupted_at = -math.inf
        self._warned = False
        self._caught_up = self._has_caught_up = False
        self._wake: Callable[[], None] = lambda: None

    def note_interrupt(self, passed_on: bool = False) -> None:
        self._interrupted_at = time.monotonic()
        if not self._connection.ui.frontend.was_withdrawal():
            self.interrupts.append(self._interrupted_at)
            self._handled += passed_on
        self._wake()

    def on_interrupt(self) -> None:
        # Jupyter interrupts a kernel before it restarts it.
        if self._connection.ui.frontend.is_restarting():
            raise Interrupted("The kernel is restarting. The cell runs on; %allocate re-attaches.")
        self._connection.send(messages.Interrupt(self.transcript.task))

    def is_done(self) -> bool:
        return self._caught_up and self.transcript.ended

    @property
    def has_unsent_interrupt(self) -> bool:
        """A short task can end before it is known by its number, which an interrupt needs."""
        return bool(self.interrupts) and not self._handled

    def follow(self, request: Message) -> Transcript:
        """Ranks may still be busy after a second interrupt."""
        with self._connection.exchange() as exchange, interrupts_call(self.note_interrupt):
            self._connection.ui.frontend.was_withdrawal()  # of a prompt that was no cell's
            self._exchange, self._wake = exchange, exchange.wake
            exchange.send(request)
            try:
                while not (self.is_done() or self._gave_up()):
                    self._advance()
                self._warn()
                self._wait_if_job_is_ending()
            except LinkLost:
                if task := self.transcript.task:
                    for event in self._connection.monitor.missed(task, self._position):
                        self.transcript.apply(event)
                raise
            finally:
                frontend = self._connection.ui.frontend
                frontend.is_following = frontend.wants_background = False
                self._view.finish(self.transcript)
                if self.transcript.task and not self.transcript.ended:
                    with contextlib.suppress(LinkLost):
                        self._connection.send(messages.Leave(self.transcript.task))
        return self.transcript

    def _wait_if_job_is_ending(self) -> None:
        """If the job is ending, report that instead of the failures that it causes."""
        if self.transcript.ranks_in(RankState.DEAD):
            self._connection.monitor.wait_for_end_reason()
        while self.transcript.failures and self._connection.ending:
            self._exchange.poll(_TICK_S)  # which raises once the hub has gone

    def _gave_up(self) -> bool:
        again = self.interrupts[1 + self.transcript.was_put_off :]
        return bool(again) and time.monotonic() > again[0] + _GIVE_UP_GRACE_S

    def _advance(self) -> None:
        transcript = self.transcript
        if self.interrupts and self._connection.waiter.says_reconnecting:
            raise Interrupted(self._say_cut_off())
        # Not before the task is known, since other ranks may be running a cell in the background.
        if self._handled < len(self.interrupts) and transcript.task:
            self._handled = len(self.interrupts)
            self.on_interrupt()
            return
        if transcript.states and not transcript.ended:
            self._offer_background()
            self._warn()
            hint = self._hints.current(bool(self.interrupts), self.prompter.elsewhere)
            self._view.refresh(transcript, hint)
        try:
            prompted = self._may_prompt() and self.prompter.step()
            self._connection.waiter.attend()
            frame = None if prompted else self._exchange.poll(_TICK_S)
        except KeyboardInterrupt:  # at a prompt, the cell's or a login's
            self.note_interrupt()
            return
        if frame:
            self._take_page(frame)

    def _offer_background(self) -> None:
        """It is an error, so that Jupyter drops the cells that are queued, such as %deallocate."""
        frontend, transcript = self._connection.ui.frontend, self.transcript
        frontend.is_following = transcript.kind is TaskKind.CELL and self.can_leave
        if frontend.wants_background:
            raise Interrupted(
                f"Cell {transcript.cell} runs on in the background. %spmd_output follows it, "
                "and %spmd_interrupt ends it."
            )

    def _say_cut_off(self) -> str:
        if not self.transcript.task:
            state = "The link dropped before the cell was confirmed, so it may not have started"
        elif self._handled:
            state = "The interrupt reaches the ranks once the link is back"
        else:
            state = "The cell runs on, as the link is down"
        return (
            f"No longer waiting. {state}. Later, %spmd_output shows or follows the latest cell, "
            "and %spmd_interrupt stops it."
        )

    def _warn(self) -> None:
        if self._warned or self.transcript.kind is not TaskKind.CELL:
            return
        if warning := self._connection.monitor.warning():
            self._warned = True
            self.transcript.apply(Notice(warning))

    def _may_prompt(self) -> bool:
        # After an interrupt, the prompts that are known are about to end.
        ending = time.monotonic() < self._interrupted_at + _GIVE_UP_GRACE_S
        return self._has_caught_up and self._exchange.inbox.empty() and not ending

    def _take_page(self, frame: Frame) -> None:
        page, events = _read_page(frame)
        for event in events:
            self.transcript.apply(event)
            self.prompter.event(event)
        if page.last and not (page.caught_up and self.transcript.ended):
            self._exchange.send(messages.Follow(page.task, page.position))
        self._position, self._caught_up = page.position, page.caught_up
        self._has_caught_up |= page.caught_up

    def _read(self, prompt: str, secret: bool) -> str:
        self._view.refresh(self.transcript, "", urgent=True)
        try:
            with interrupts_raise():
                return self._connection.ui.frontend.read(prompt, secret)
        finally:
            self._view.note_prompt()
