"""Letting SIGINT reach the user's code, and nothing else."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Released(BaseException):
    """Ends a wait for ranks that will not come. `except Exception` does not catch it."""

    def __str__(self) -> str:
        return "the ranks that this one waited for will not come"


class InterruptGate:
    def __init__(self) -> None:
        self._open = False
        self._releasing = False
        self.pending = False  # a signal came while the gate was shut
        self.fired = False  # during the current task
        self.count = 0  # of the exceptions that it has raised
        self.last_raised: type[BaseException] = KeyboardInterrupt

    @property
    def is_open(self) -> bool:
        return self._open

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)

    def open(self) -> None:
        self.fired = self.pending = self._releasing = False
        self._open = True

    def close(self) -> None:
        self._open = False
        self.install()  # since libraries such as Lightning leave SIGINT ignored

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off an interrupt until the block ends, so that no message is left half sent."""
        if not self._open or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._open = False
        try:
            yield
        finally:
            self._open = True
            if self.pending:
                self.fire()

    def release(self) -> None:
        """From another thread: raise `Released` in the user's code as soon as Python runs."""
        self._releasing = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def fire(self) -> None:
        self.pending = False
        self.last_raised = Released if self._releasing else KeyboardInterrupt
        self.fired |= not self._releasing
        self._releasing = False
        self.count += 1
        raise self.last_raised

    def _on_signal(self, *_: object) -> None:
        if self._open:
            self.fire()
        self.pending = True
