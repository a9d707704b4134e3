"""Waits that torch does in C++ beyond our reach, done in Python, where they can be ended."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from ..runtime.interrupts import Released

_FIRST_GAP_S = 0.001
_LONGEST_GAP_S = 0.05


def meet(store: Any, key: str, size: int, give_up: Callable[[], bool]) -> None:
    """Returns on all `size` ranks or on none, so that nobody goes on to connect alone."""
    if store.add(f"{key}/arrived", 1) == size:
        store.compare_set(key, "", "go")
    gap = _FIRST_GAP_S
    while not (store.check([key]) or give_up()):
        time.sleep(gap)
        gap = min(gap * 1.5, _LONGEST_GAP_S)
    if store.compare_set(key, "", "off") != b"go":
        raise Released


class AnySourceWork(dist.Work):
    """gloo's receive from any source, which closing the connections does not end.

    So a thread does the waiting. If it is given up, that thread stays until the rank ends.
    """

    def __init__(
        self, work: Any, unblocked: Future[None], on_source: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._work, self._unblocked, self._on_source = work, unblocked, on_source
        self._result: Future[bool] | None = None

    def wait(self, *arguments: Any, **options: Any) -> bool:
        if self._result is None:
            self._result = result = Future[bool]()

            def wait_for_source() -> None:
                try:
                    finished = self._work.wait(*arguments, **options)
                    self._on_source(self._work._source_rank())
                    result.set_result(finished)
                except RuntimeError as error:
                    result.set_exception(error)

            threading.Thread(target=wait_for_source, name="spmd-recv", daemon=True).start()
        either: list[Future[Any]] = [self._result, self._unblocked]
        if self._result not in wait(either, return_when="FIRST_COMPLETED").done:
            raise Released
        return self._result.result()

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())

    def _source_rank(self) -> int:
        return int(self._work._source_rank())

    source_rank = _source_rank
