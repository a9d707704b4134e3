"""Letting SIGINT reach the user's code, and nothing else."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONGEST_DELAY_S = 10


class Released(BaseException):
    """Ends a wait for ranks that will not come. `except Exception` does not catch it."""

    def __str__(self) -> str:
        return "the ranks that this one waited for will not come"


class InterruptGate:
    """Owns the handler of SIGINT. The main thread calls it, but any thread may `release`."""

    def __init__(self) -> None:
        self._open = False
        self._releasing = False
        self.pending = False  # a signal came while the gate was shut
        self.fired = False  # during the current task
        self.count = 0  # of the exceptions that it has raised
        self.last_raised: type[BaseException] = KeyboardInterrupt
        # Whether the user's code is at work that is better finished. `resume` marks its end.
        self.is_bad_moment: Callable[[], bool] = lambda: False
        self._delay: threading.Timer | None = None

    @property
    def is_open(self) -> bool:
        return self._open

    @property
    def is_bypassed(self) -> bool:
        """Whether the user's code has a handler of its own."""
        return callable(handler := signal.getsignal(signal.SIGINT)) and handler != self._on_signal

    def install(self) -> None:
        # Each cell does this, and signal.signal would look for the old handler in an enum.
        _signal.signal(signal.SIGINT, self._on_signal)

    def open(self) -> None:
        self.fired = self.pending = self._releasing = False
        self._open = True

    def close(self) -> None:
        self._open = False
        self._end_delay()
        self.install()  # since libraries such as Lightning leave SIGINT ignored

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off an interrupt until the block ends, so that none of it is left half done."""
        if not self._open or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._open = False
        try:
            yield
        finally:
            self._open = True
            if self.pending:
                self.pending = False
                self._on_signal()
            self.resume()

    @contextmanager
    def reopened(self) -> Iterator[None]:
        """For a wait of our own after the user's code. It hears what has come in between."""
        self._open = True
        try:
            if self.pending:
                self.fire()
            yield
        finally:
            self.close()

    def release(self) -> None:
        """From another thread: raise `Released` in the user's code, at its next good moment."""
        self._releasing = True
        if not self._delay:  # a second signal would not wait for that
            signal_main_thread(signal.SIGINT)

    def resume(self) -> None:
        """Raise an interrupt that came at a bad moment, if that is over."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if self._delay and self._open and on_main_thread and not self.is_bad_moment():
            self.fire()

    def fire(self) -> None:
        self._end_delay()
        self.pending = False
        self.last_raised = Released if self._releasing else KeyboardInterrupt
        self.fired |= not self._releasing
        self._releasing = False
        self.count += 1
        raise self.last_raised

    def _on_signal(self, *_: object) -> None:
        if not self._open:
            self.pending = True
        elif self._delay or not self.is_bad_moment():
            self.fire()
        else:
            self._delay = threading.Timer(_LONGEST_DELAY_S, signal_main_thread, [signal.SIGINT])
            self._delay.start()

    def _end_delay(self) -> None:
        if delay := self._delay:
            self._delay = None
            delay.cancel()


def signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
