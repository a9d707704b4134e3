"""Running a task and following it to its end: output, prompts and interrupts."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ..output.transcript import Transcript
from ..protocol import messages
from ..protocol.codec import Frame, decode
from ..protocol.events import Answered, Event, RankState
from ..protocol.ranks import name_ranks
from .connection import Exchange, HubConnection
from .frontend import View

_TICK_S = 0.1
_GIVE_UP_GRACE_S = 1.0  # so that a double click on the stop button does not abandon a cell
_HINT_AFTER_S = 2.0


def run_task(connection: HubConnection, run: messages.Run, view: View) -> tuple[int, Transcript]:
    """Returns the task's number and transcript. Ranks are still busy after a second interrupt."""
    with connection.exchange() as exchange:
        follower = _Follower(connection, exchange, view)
        with _interrupts_call(follower.note_interrupt):
            exchange.send(run)
            try:
                follower.follow()
            finally:
                view.finish(follower.transcript)
    return follower.task, follower.transcript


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
    decoded = (decode(line).message for line in frame.payload.splitlines())
    return page, [e for e in decoded if isinstance(e, Event) and e.task == page.task]


class _Follower:
    def __init__(self, connection: HubConnection, exchange: Exchange, view: View) -> None:
        self._connection, self._exchange, self._view = connection, exchange, view
        self.transcript = Transcript()
        self.task = 0
        self._interrupts: list[float] = []
        self._forwarded = 0
        self._trouble_since: float | None = None

    def note_interrupt(self) -> None:
        self._interrupts.append(time.monotonic())
        self._exchange.wake()

    def follow(self) -> None:
        caught_up = False
        while not (caught_up and self.transcript.ended):
            if self._forwarded < len(self._interrupts):
                self._forwarded = len(self._interrupts)
                # Before the first page, the task's number is not known, but it is the latest.
                self._connection.send(messages.Interrupt(self.task or None))
            if (
                len(self._interrupts) > 1
                and time.monotonic() > self._interrupts[1] + _GIVE_UP_GRACE_S
            ):
                return
            if self.transcript.states and not self.transcript.ended:
                self._view.refresh(self.transcript, self._hint())
            if frame := self._exchange.poll(_TICK_S):
                caught_up = self._take_page(frame)
            elif caught_up and self.transcript.prompts:
                self._answer_prompt()
            if caught_up and self.transcript.prompts.keys() == self.transcript.busy != set():
                self._answer_prompt()

    def _take_page(self, frame: Frame) -> bool:
        page, events = _read_page(frame)
        self.task = page.task
        for event in events:
            self.transcript.apply(event)
            self._view.event(event)
        if page.last and not (page.caught_up and self.transcript.ended):
            self._exchange.send(messages.Follow(page.task, page.position))
        return page.caught_up

    def _answer_prompt(self) -> None:
        if time.monotonic() < max(self._interrupts, default=0.0) + _GIVE_UP_GRACE_S:
            return  # the prompt is about to end
        rank, prompt = min(self.transcript.prompts.items())
        self._view.refresh(self.transcript, "", urgent=True)
        try:
            with _interrupts_call(_raise_interrupt):
                text: str | None = self._view.ask(rank, prompt)
        except KeyboardInterrupt:
            self.note_interrupt()
            return
        except (EOFError, NotImplementedError):  # the latter from a kernel with no input channel
            text = None
        self.transcript.apply(Answered(ranks=frozenset({rank})))
        self._connection.send(messages.Answer(rank, text))

    def _hint(self) -> str:
        transcript = self.transcript
        waiting = transcript.ranks_in(RankState.WAITING)
        if not (transcript.failures or waiting or self._interrupts):
            return transcript.quiet
        self._trouble_since = self._trouble_since or time.monotonic()
        if time.monotonic() - self._trouble_since < _HINT_AFTER_S:
            return ""
        if not transcript.busy:
            return "Healing the process groups…"
        working = name_ranks(transcript.busy - waiting or transcript.busy)
        if self._interrupts:
            return f"Waiting for {working} to stop. Interrupt again to get the notebook back."
        sentences = [
            f"Rank {first} failed ({transcript.failures[first].summary})."
            for first in transcript.root_causes_first()[:1]
        ]
        sentences.append(f"Still at work: {working}.")
        if waiting:
            sentences.append(f"To be released after that: {name_ranks(waiting)}.")
        return f"{' '.join(sentences)} Interrupt to stop the cell.\n{transcript.quiet}".strip()


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _interrupts_call(action: Callable[[], None]) -> Iterator[None]:
    """A KeyboardInterrupt at an arbitrary line could lose an event or tear a display message."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
