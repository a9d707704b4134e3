"""Letting SIGINT reach the user's code, and nothing else."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import library_imports, stdio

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
        self._importing_since: float | None = None  # an interrupt has waited for an import
        self._diverted: list[BaseException] | None = None  # a list while the gate is held
        self._ignored: set[str] = set()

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
        self._importing_since, self._ignored = None, set()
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
        self._open, self._diverted = False, []
        try:
            yield
        finally:
            diverted, self._diverted, self._open = self._diverted, None, True
            if diverted:
                raise diverted[0]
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

    def divert(self, error: BaseException, source: str) -> None:
        """For what a hook of the user's has raised in our own code, while the gate was shut."""
        if self._diverted is not None:
            self._diverted.append(error)
        elif source not in self._ignored:
            self._ignored.add(source)
            what = f"{type(error).__name__} between cells"
            stdio.warn(f"{source} raised {what}. That was ignored, and the rank goes on.")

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
        self.pending, self._importing_since = False, None
        self.last_raised = Released if self._releasing else KeyboardInterrupt
        self.fired |= not self._releasing
        self._releasing = False
        self.count += 1
        raise self.last_raised

    def _on_signal(self, *_: object) -> None:
        if not self._open:
            self.pending = True
        elif (frame := library_imports.import_in_progress()) and not self._insists():
            library_imports.call_on_return(frame, self._after_import)
        elif self._delay or not self.is_bad_moment():
            self.fire()
        else:
            self._delay = threading.Timer(_LONGEST_DELAY_S, signal_main_thread, [signal.SIGINT])
            self._delay.start()

    def _insists(self) -> bool:
        """A first interrupt waits for an import however long it takes, but a later one does not."""
        self._importing_since = self._importing_since or time.monotonic()
        return time.monotonic() - self._importing_since > _LONGEST_DELAY_S

    def _after_import(self) -> None:
        if self._importing_since:
            self._importing_since = -math.inf
            self._on_signal()

    def _end_delay(self) -> None:
        if delay := self._delay:
            self._delay = None
            delay.cancel()


def signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
