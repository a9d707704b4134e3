"""Asking the user from inside a rank: `input()`, `getpass()` and the debugger's commands."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable

from ....protocol.events import Event, Prompted
from ....protocol.messages import Answer, Reply
from ..patches import Python

_MAX_PROMPT_CHARS = 1000


class Prompts:
    """Owns the rank's one prompt. Any thread may ask, and the side thread delivers the answer."""

    def __init__(self, publish: Callable[[Event], None]) -> None:
        self._publish = publish
        self._pid = os.getpid()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._in_task = False
        self.is_visiting: Callable[[], object] = bool
        self.turn = threading.RLock()  # a rank has one prompt, however many threads ask
        self.asking = self.in_debugger = False
        # A reply that is meant for the debugger, and ends each prompt that was opened inside it.
        self.leaving: Reply | None = None

    def install(self) -> None:
        Python.INPUT.replace(lambda prompt="", /: self._read_line(prompt, secret=False))
        Python.GETPASS.replace(lambda prompt="Password: ", *_, **__: self._read_line(prompt, True))

    @property
    def obstacle(self) -> str:
        """Why nobody can be asked now."""
        if os.getpid() != self._pid:
            return "a worker process has no prompt. For a DataLoader, pass num_workers=0"
        if self.is_visiting():
            return "code that runs beside a cell has no prompt. %debug_rank stops the cell itself"
        return "" if self._in_task else "a thread has no prompt once its cell has ended"

    def begin_task(self) -> None:
        self._in_task = True

    def end_task(self) -> None:
        self._in_task = False
        self.deliver(Answer(reply=Reply.QUIT))

    def deliver(self, answer: Answer) -> None:
        self._answers.put(answer)

    def ask(self, prompt: Prompted) -> Answer:
        with self.turn:
            # A new queue, since an interrupted prompt's answer may still be in the old one.
            answers = self._answers = queue.SimpleQueue[Answer]()
            if self.obstacle:
                return Answer(reply=Reply.QUIT)
            try:
                self.asking = True
                self._publish(prompt)
                return answers.get()
            finally:
                self.asking = False

    def _read_line(self, prompt: object, secret: bool) -> str:
        if obstacle := self.obstacle:
            raise EOFError(obstacle)
        with self.turn:
            answer = (
                Answer(reply=self.leaving)
                if self.leaving
                else self.ask(Prompted(str(prompt)[-_MAX_PROMPT_CHARS:], secret))
            )
            if answer.reply is Reply.TEXT:
                return answer.text
            if answer.reply in (Reply.CONTINUE, Reply.QUIT) and self.in_debugger:
                self.leaving = answer.reply
        raise EOFError(
            "the notebook cannot show a prompt" if answer.reply is Reply.NO_PROMPT else "no answer"
        )
