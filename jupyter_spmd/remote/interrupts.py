"""Letting SIGINT reach the user's code, and nothing else."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class InterruptGate:
    def __init__(self) -> None:
        self._open = False
        self._waiting = False
        self.fired = False  # during the current task

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)

    def open(self) -> None:
        self.install()  # again, as libraries such as Lightning leave SIGINT ignored
        self.fired = self._waiting = False
        self._open = True

    def close(self) -> None:
        self._open = False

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
        if self._waiting:
            self.fire()

    def fire(self) -> None:
        self.fired, self._waiting = True, False
        raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        if self._open:
            self.fire()
        self._waiting = True
