"""Keeping what a visit prints apart from what its host does."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ....protocol.events import Event, Text

_MOST_HELD = 2**16


class _Stream:
    """Stands in for a stream. Only one thread's text is taken, and all else is passed on."""

    def __init__(self, plain: Any, publish: Callable[[Event], None]) -> None:
        self.plain, self._publish = plain, publish
        self.thread: int | None = threading.get_ident()
        self._held = ""

    def write(self, text: str) -> int:
        if threading.get_ident() != self.thread:
            return int(self.plain.write(text) or 0)
        self._held += text
        if "\n" in text or len(self._held) > _MOST_HELD:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if threading.get_ident() != self.thread:
            self.plain.flush()
        elif text := self._held:
            self._held = ""
            self._publish(Text(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)


@contextlib.contextmanager
def printing_to(publish: Callable[[Event], None]) -> Iterator[None]:
    """For this thread. Loggers and C code keep their own streams, which are the host's."""
    streams = {name: _Stream(getattr(sys, name), publish) for name in ("stdout", "stderr")}
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, stream in streams.items():
            stream.flush()
            stream.thread = None
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.plain)
            _retired[name] = stream


# Before Python 3.12, `print` in another thread holds no reference to the stream that it is using.
_retired: dict[str, _Stream] = {}
