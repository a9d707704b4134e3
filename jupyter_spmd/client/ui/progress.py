"""Saying how a copy is getting on, and what it came to."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...output import wording
from ...output.wording import precise_size
from .interrupts import raise_if_interrupted
from .user_interface import UserInterface

_INTERVAL_S = 0.5  # a copy that takes less shows only its result
_NAMES_SHOWN = 5


def some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


class ProgressLine:
    """One line that is rewritten. At the end, `result` takes its place."""

    def __init__(self, ui: UserInterface, quiet: bool) -> None:
        self.result = ""
        self._ui, self._quiet = ui, quiet
        self._due = time.monotonic() + _INTERVAL_S

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._quiet:
            self._ui.frontend.progress(_printable(self.result), final=True)

    def say(self, text: str) -> None:
        raise_if_interrupted()
        if not self._quiet and (now := time.monotonic()) >= self._due:
            self._due = now + _INTERVAL_S
            self._ui.frontend.progress(_printable(text))

    def begin(self, doing: str, total: int) -> None:
        self._doing, self._total, self._done, self._began = doing, total, 0, time.monotonic()

    def advance(self, nbytes: int) -> None:
        raise_if_interrupted()
        self._done += nbytes
        if (now := time.monotonic()) >= self._due:
            rate = self._done / max(now - self._began, 1e-3)
            total = max(self._total, self._done)  # a log may have grown
            self.say(
                f"{self._doing}: {precise_size(self._done)} of {precise_size(total)}, "
                f"at {precise_size(rate)}/s, "
                f"{wording.duration((total - self._done) / max(rate, 1))} left"
            )


def _printable(text: str) -> str:
    """A file's name need not be valid UTF-8, but a kernel's message must."""
    return text.encode(errors="backslashreplace").decode()
