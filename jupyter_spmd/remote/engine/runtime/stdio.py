"""A rank's `sys.stdout` and `sys.stderr`, which write to the pipe that its agent reads."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


def install() -> None:
    """The fork server's streams will not do: they still take these descriptors for its log file."""
    for name in _DESCRIPTORS:
        _open(name)


def reopen_closed() -> None:
    for name in _DESCRIPTORS:
        if getattr(getattr(sys, name), "closed", False):
            _open(name)


def flush() -> None:
    for name in _DESCRIPTORS:
        with contextlib.suppress(ValueError, OSError):  # the user's code closed it
            getattr(sys, f"__{name}__").flush()


@contextlib.contextmanager
def fresh() -> Iterator[None]:
    """For the debugger, which may find the streams redirected, or in the middle of a write."""
    names = [form for name in _DESCRIPTORS for form in (name, f"__{name}__")]
    kept = {name: getattr(sys, name) for name in names}
    with contextlib.suppress(RuntimeError):
        flush()
    install()
    try:
        yield
    finally:
        flush()
        vars(sys).update(kept)


def _open(name: str) -> None:
    stream = open(  # noqa: SIM115
        _DESCRIPTORS[name], "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False
    )
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)


def warn(text: str) -> None:
    """Past a `sys.stdout` that the user may have replaced."""
    flush()
    os.write(2, f"Warning: {text}\n".encode())
