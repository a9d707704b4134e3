"""Waiting a bounded time for a call that the network may block for ever. A thread for each."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

WAKE_S = 0.2  # Windows delivers an interrupt only between waits

T = TypeVar("T")


class Attempt(Generic[T]):
    def __init__(self, call: Callable[[], T]) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        threading.Thread(target=self._run, args=(call,), name="spmd-attempt", daemon=True).start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._future.set_result(call())
        except Exception as error:  # noqa: BLE001 - raised again by `result`
            self._future.set_exception(error)

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._future.done() and (left := deadline - time.monotonic()) > 0:
            concurrent.futures.wait([self._future], min(left, WAKE_S))
        return self._future.done()

    def result(self) -> T:
        return self._future.result()

    def abandon(self, dispose: Callable[[T], object]) -> None:
        """What the call still brings, such as the site's only session, must not stay open."""
        self._future.add_done_callback(lambda done: done.exception() or dispose(done.result()))


def call_within(
    seconds: float, call: Callable[[], T], dispose: Callable[[T], object], cause: str = "timed out"
) -> T:
    """Raises `TimeoutError` after that long. A result that comes later goes to `dispose`."""
    attempt = Attempt(call)
    try:
        if not attempt.ends_within(seconds):
            raise TimeoutError(cause)
        return attempt.result()
    except BaseException:
        attempt.abandon(dispose)
        raise
