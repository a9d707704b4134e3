"""Deciding when to prompt and for which ranks, and passing on what the user types."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ...output.transcript import Transcript
from ...protocol import events, messages
from ...protocol.events import Prompted, RankState
from ...protocol.messages import Answer, Reply
from ...protocol.ranks import Ranks, format_ranks
from ..connection.requests import HubConnection
from .debug_prompt import Debugger

_GATHER_S = 1.0  # for ranks that are about to reach the same prompt

Question = tuple[str, bool, int]  # the prompt, whether it is secret, and how often a rank has asked
Read = Callable[[str, bool], str]


@dataclass(frozen=True)
class _Given:
    answer: Answer
    latecomers: Ranks  # they were at their own work, so they may have been on their way to ask


class Prompter:
    """Owns the prompts of one task that are being answered. The user's thread calls it."""

    def __init__(
        self, connection: HubConnection, transcript: Transcript, read: Read, attached: bool
    ) -> None:
        """An `attached` one is there to debug, and leaves the cell's `input()` to its notebook."""
        self._connection, self._transcript, self._read = connection, transcript, read
        self._attached = attached
        self.debugger = Debugger(connection, transcript, echo=attached)
        self.had_no_input = False
        self._denied: dict[int, Prompted] = {}
        self._gathering_since: float | None = None
        self._in_conversation = False
        self._asked: Counter[tuple[int, str]] = Counter()
        self._given: dict[Question, _Given] = {}
        self._typed: Callable[[], None] | None = None

    @property
    def elsewhere(self) -> Ranks:
        """Ranks whose prompt another debugger has."""
        return frozenset(self._denied.keys() & self._transcript.stops.keys() - self.debugger.held)

    def event(self, event: events.Event) -> None:
        if isinstance(event, Prompted) and not event.command:
            self._asked.update((rank, event.prompt) for rank in event.ranks)
        self.debugger.event(event)

    def step(self) -> bool:
        """Call when all news is in. True if it has prompted, and so there may be more."""
        if typed := self._typed:  # held back until now, to act on what happened during the typing
            self._typed = None
            self._claim(self._wanted())
            typed()
            return True
        if self.debugger.is_busy:
            return False
        if not (wanted := self._wanted()):
            self._gathering_since, self._in_conversation = None, False
            self.debugger.flush()
            return False
        if self._should_wait():
            return False
        if questions := self._claim(wanted):
            self._ask(questions)
        elif self.debugger.stopped and not self.debugger.is_busy and self.debugger.settle():
            self._read_command()
        return True

    def _wanted(self) -> Ranks:
        transcript, held = self._transcript, self.debugger.held
        return frozenset(
            rank
            for rank, prompt in transcript.prompts.items()
            if self._denied.get(rank) is not prompt
            and (rank in held or rank in transcript.stops or not self._attached)
        )

    def _should_wait(self) -> bool:
        now = time.monotonic()
        self._gathering_since = self._gathering_since or now
        if self._in_conversation or self._attached:
            return False
        coming = self._transcript.ranks_in(RankState.RUNNING)
        return bool(coming) and now < self._gathering_since + _GATHER_S

    def _claim(self, wanted: Ranks) -> Ranks:
        """Returns those that ask for input."""
        transcript, held = self._transcript, self.debugger.held
        granted = wanted & held
        if new := wanted - held:
            fresh = self._connection.call(messages.Claim(new), messages.Claim).ranks
            self._denied |= {rank: transcript.prompts[rank] for rank in new - fresh}
            self.debugger.take(fresh.intersection(transcript.stops))
            granted |= fresh
        return granted.difference(transcript.stops)

    def _read_command(self) -> None:
        debugger, focus = self.debugger, self.debugger.focus
        assert focus is not None
        self._in_conversation, prompt = True, self._transcript.prompts[focus]
        answer = self._answer(f"(rank {focus}) {prompt.prompt}", prompt.secret)

        def obey() -> None:
            if self._transcript.prompts.get(focus) is not prompt:
                print(f"*** That was not run: rank {focus} is no longer at this prompt.")
            elif answer.reply is Reply.TEXT:
                debugger.obey(answer.text)
            elif answer.reply is Reply.END_OF_FILE:
                debugger.end_of_file()
            elif self._attached:
                debugger.leave()
            else:
                self._send(debugger.stopped, answer)

        self._typed = obey

    def _ask(self, askers: Ranks) -> None:
        transcript, question = self._transcript, self._question_of(min(askers))
        ranks = frozenset(rank for rank in askers if self._question_of(rank) == question)
        if (given := self._given.get(question)) and (late := ranks & given.latecomers):
            self._send(late, given.answer)
            return
        answer = self._answer(f"[{format_ranks(ranks)}] {question[0]}", question[1])

        def reply() -> None:
            others = transcript.ranks_in(RankState.RUNNING, RankState.PAUSED) - ranks
            if others:
                self._given[question] = _Given(answer, others)
            self._send(ranks, answer)
            self._gathering_since = None

        self._typed = reply

    def _question_of(self, rank: int) -> Question:
        prompt = self._transcript.prompts[rank]
        return prompt.prompt, prompt.secret, self._asked[rank, prompt.prompt]

    def _answer(self, prompt: str, secret: bool) -> Answer:
        try:
            return Answer(text=self._read(prompt, secret))
        except EOFError:
            return Answer(reply=Reply.END_OF_FILE)
        except (NotImplementedError, OSError):  # a kernel with no input channel, or a closed stdin
            self.had_no_input = True
            return Answer(reply=Reply.NO_PROMPT)

    def _send(self, ranks: Ranks, answer: Answer) -> None:
        self._transcript.apply(events.Answered(ranks=ranks))
        self._connection.send(Answer(ranks, answer.text, answer.reply))
