"""Which frames a debugger shows, stops in and selects, and assigning to their variables."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ...common.stacks import is_cell
from ..runtime.tracebacks import MACHINERY


def callers(frame: FrameType) -> list[FrameType]:
    """From the outermost to `frame`."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1]


def awaiting(coroutine: Any) -> list[FrameType]:
    """The frames of a suspended coroutine, from the outermost."""
    found = []
    while frame := getattr(coroutine, "cr_frame", None):
        found.append(frame)
        coroutine = coroutine.cr_await
    return found


def is_machinery(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(MACHINERY)


def runs_for_user(frame: FrameType | None) -> bool:
    """Whether a cell or a script has called it, and not IPython or the engine."""
    while frame and not is_machinery(frame):
        if frame.f_globals.get("__name__") == "__main__":
            return True
        frame = frame.f_back
    return frame is None


def is_statement(frame: FrameType) -> bool:
    """IPython runs each top-level statement of a cell in a frame of its own."""
    return frame.f_code.co_name == "<module>" and is_cell(frame.f_code.co_filename)


@contextlib.contextmanager
def assignments_kept(frame: FrameType, names: dict[str, Any]) -> Iterator[None]:
    """Before Python 3.13, `names` is a copy that the next look at the frame overwrites."""
    if sys.version_info >= (3, 13) or names is frame.f_globals:
        yield
        return
    before = dict(names)
    try:
        yield
    finally:
        changed = {name: new for name, new in names.items() if before.get(name, before) is not new}
        if changed:
            frame.f_locals.update(changed)
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
