"""A rank's `sys.stdout` and `sys.stderr`, which write to the pipe that its agent reads."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_NAMES = ("stdout", "stderr", "__stdout__", "__stderr__")


def install() -> None:
    """The fork server's streams will not do: they still take these descriptors for its log file."""
    for name in _DESCRIPTORS:
        _open(name)


class StandardStreams:
    """Owns a spare descriptor of the pipe, and the streams that cells have put in place of ours.

    The main thread calls it, but for `flush_replacements`.
    """

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        self._replacements: dict[int, object] = {}
        self._flushing: threading.Thread | None = None

    def settle(self) -> None:
        """Between tasks, write out what is buffered, and undo what would lose the next output."""
        for name, fd in _DESCRIPTORS.items():
            try:
                os.fstat(fd)
            except OSError:
                os.dup2(self._pipe, fd)
            stream = vars(sys).get(name)
            with contextlib.suppress(BaseException):  # it may be any object of the user's
                if _is_closed(stream) or name not in vars(sys):
                    _open(name)
                elif stream is not vars(sys)[f"__{name}__"] and stream.fileno() == fd:  # type: ignore[union-attr]
                    # Collected once the cell has run again, it would close what its successor uses.
                    self._replacements[id(stream)] = stream
        with contextlib.suppress(BaseException):
            flush()

    def flush_replacements(self) -> None:
        """While a cell runs, since they buffer whole blocks. A full pipe holds up only a thread."""
        is_replaced = any(vars(sys).get(n) is not vars(sys).get(f"__{n}__") for n in _DESCRIPTORS)
        if is_replaced and not (self._flushing and self._flushing.is_alive()):
            self._flushing = threading.Thread(target=flush, args=[io.TextIOWrapper], daemon=True)
            self._flushing.start()


def flush(kind: type = object) -> None:
    for name in _NAMES:
        with contextlib.suppress(Exception):  # the user's code has closed or replaced it
            if isinstance(stream := getattr(sys, name), kind):
                stream.flush()  # type: ignore[attr-defined]


@contextlib.contextmanager
def fresh() -> Iterator[None]:
    """For the debugger, which may find the streams redirected, or in the middle of a write."""
    kept = {name: getattr(sys, name) for name in _NAMES}
    flush()
    install()
    try:
        yield
    finally:
        flush()
        vars(sys).update(kept)


def _is_closed(stream: Any) -> bool:
    try:
        return getattr(stream, "closed", False) is True
    except ValueError:  # its buffer has been detached
        return True


def _open(name: str) -> None:
    stream = open(  # noqa: SIM115
        _DESCRIPTORS[name], "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False
    )
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)


def warn(text: str) -> None:
    """Past a `sys.stdout` that the user may have replaced."""
    flush()
    with contextlib.suppress(OSError):  # the user's code has closed the descriptor
        os.write(2, f"Warning: {text}\n".encode(errors="backslashreplace"))
