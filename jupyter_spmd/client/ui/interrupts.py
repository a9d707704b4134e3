"""Choosing what the user's interrupt does, for a while."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def interrupts_call(action: Callable[[], None]) -> Iterator[None]:
    """A KeyboardInterrupt at an arbitrary line could lose an event or tear a display message."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def interrupts_raise() -> contextlib.AbstractContextManager[None]:
    """For prompts, which nothing else would end."""
    return interrupts_call(_raise_interrupt)


def _raise_interrupt() -> None:
    raise KeyboardInterrupt
