"""Having `%timeit` choose one number of loops on all ranks, as the code may hold a collective."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..patches import Ipython
from .after_import import after_import

_LONG_ENOUGH_S = 0.2  # IPython tries ten times as many loops until they take this long


def install(agree: Callable[[str, bool], bool]) -> None:
    """`agree` gives the answer of the first rank that was asked that question."""

    def wrap(plain: Any) -> Any:
        def wrapper(timer: Any, number: int) -> float:
            seconds, caller = float(plain(timer, number)), sys._getframe(1)
            if caller.f_code.co_name != "timeit":  # the magic has chosen, and is now measuring
                return seconds
            question = f"timeit/{number}/{caller.f_locals.get('stmt')}"
            if agree(question, seconds >= _LONG_ENOUGH_S):
                return max(seconds, _LONG_ENOUGH_S)
            return min(seconds, 0.99 * _LONG_ENOUGH_S)

        return wrapper

    after_import("IPython.core.magics.execution", lambda _: Ipython.TIMEIT.wrap(wrap))
