"""Putting a method of ours around a call of torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def around(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """For `Patch.wrap`. `ours` is given torch's own function, and then the call's arguments.

    A rank that waits in it is said to wait in a call of that name, unless it begins with `_`.
    """

    def wrap(original: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return ours(original, *arguments, **options)

        return wrapper

    return wrap
