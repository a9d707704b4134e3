"""Finding a library's import on the stack, and acting as soon as it has ended.

Python forgets a module whose import is cut short, but not the submodules that it has imported. Many
libraries cannot be imported again after that.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...common.stacks import is_library


def import_in_progress() -> FrameType | None:
    """The outermost import of a library that this thread is in. The user's modules do not count."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "<module>" and not is_library(code.co_filename):
            break
        if code.co_name == "_find_and_load" and code.co_filename.startswith("<frozen "):
            found = frame
    return found


def call_on_return(frame: FrameType, action: Callable[[], None]) -> None:
    """What `action` raises comes out of that frame."""
    if frame.f_trace:
        return
    tracer = sys.gettrace()

    def follow(_: FrameType, event: str, __: object) -> Any:
        if event == "return":
            sys.settrace(tracer)
            action()
        return follow

    frame.f_trace, frame.f_trace_lines = follow, False
    sys.settrace(tracer or (lambda *_: None))  # a frame is traced only while its thread is
