"""Where the user's interrupt may land in the notebook's half.

Python raises it at any line, which could leave a job unrecorded, a clean-up half done or a library
half imported. So within a call of ours it is put off until the main thread is found waiting.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar, cast

from ...protocol.errors import Interrupted

_LOOK_GAP_S = 0.005
# How long an interrupt is put off at most, by what the thread is doing.
_AT_WORK_S = 1.0
_CLEANING_UP_S = 10.0
_IMPORTING_S = 60.0

Function = TypeVar("Function", bound=Callable[..., Any])


class _Deferral:
    """Is SIGINT's handler during one call. While it holds an interrupt, its thread repeats that."""

    def __init__(self) -> None:
        self._handled, self._imports = sys.exc_info()[1], _count_imports()  # the caller's own
        self._since: float | None = None
        self._place: object = None
        self._is_taking = False
        self._repeating = threading.Lock()

    def __call__(self, _: int, frame: FrameType | None) -> None:
        if self._is_taking:
            return
        if self._since is None:
            self._since = time.monotonic()
            self._repeating.acquire()
            _thread.start_new_thread(self._repeat, ())  # threading's would take locks
        before, self._place = self._place, frame and (id(frame), frame.f_lasti)
        if _count_imports() > self._imports:
            patience = _IMPORTING_S
        elif sys.exc_info()[1] is not self._handled:
            patience = _CLEANING_UP_S
        else:
            patience = 0 if self._place == before else _AT_WORK_S
        if self._since is not None and time.monotonic() - self._since >= patience and self.take():
            raise KeyboardInterrupt

    def _repeat(self) -> None:
        time.sleep(_LOOK_GAP_S)
        while not self._is_taking:
            if hasattr(signal, "pthread_kill"):  # which also ends a sleep
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                _thread.interrupt_main()
            time.sleep(_LOOK_GAP_S)
        self._repeating.release()

    def take(self) -> bool:
        """Whether an interrupt was being put off. Now it is the caller's to act on."""
        if self._since is None:
            return False
        self._is_taking = True
        with self._repeating:  # after which no repeat is on its way
            self._since = self._place = None
        self._is_taking = False
        return True


def _count_imports() -> int:
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


def _handler() -> object:
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


def interruptible(function: Function, title: str = "The call") -> Function:
    """For each magic and public call. An interrupt ends it with a sentence and no traceback."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if _handler() is not signal.default_int_handler:  # an outer call's, or the user's own
            return function(*arguments, **options)
        deferral = _Deferral()
        try:
            try:
                signal.signal(signal.SIGINT, deferral)
                result = function(*arguments, **options)
            finally:
                is_late = _replace_handler(signal.default_int_handler)
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:
                raise
            raise Interrupted(f"{title} was interrupted.") from None
        if is_late:
            raise Interrupted(f"{title} had already finished when the interrupt came.")
        return result

    return cast(Function, wrapper)


def _replace_handler(handler: Any) -> bool:
    """Returns whether an interrupt was being put off, which the new handler has not seen."""
    noted: list[object] = []
    previous = signal.signal(signal.SIGINT, lambda *_: noted.append(None))
    was_put_off = isinstance(previous, _Deferral) and previous.take()
    signal.signal(signal.SIGINT, handler)
    return was_put_off or bool(noted)


def raise_if_interrupted() -> None:
    """For work that never waits, at a point where it is safe to stop."""
    if isinstance(handler := _handler(), _Deferral) and handler.take():
        raise KeyboardInterrupt


@contextlib.contextmanager
def interrupts_call(action: Callable[[], None]) -> Iterator[None]:
    """In this block an interrupt raises nothing, unless `action` does."""
    if (previous := _handler()) is None:
        yield
        return
    try:
        if _replace_handler(lambda *_: action()):
            action()
        yield
    finally:
        signal.signal(signal.SIGINT, cast(Any, previous))


def interrupts_raise() -> contextlib.AbstractContextManager[None]:
    """For prompts, which nothing else would end."""
    return interrupts_call(_raise_interrupt)


def _raise_interrupt() -> None:
    raise KeyboardInterrupt
