"""Looking inside a rank: pdb on its last failure, and where it is now."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

from IPython.core.debugger import Pdb
from IPython.core.interactiveshell import InteractiveShell

from ..protocol.errors import SpmdError
from .tracebacks import users_frames


def post_mortem(error: BaseException | None, rank: int) -> None:
    frames = None if error is None else users_frames(error)
    if error is None or frames is None:
        raise SpmdError(
            "The cell failed before any of its code ran, so there are no frames to debug."
        )
    debugger = Pdb(nosigint=True)
    debugger.prompt = f"(rank {rank}) ipdb> "
    debugger.reset()
    debugger.botframe = frames.tb_frame
    # Given the exception, pdb can also walk its causes. Older ones take only a traceback.
    chained = hasattr(debugger, "do_exceptions")
    try:
        debugger.interaction(None, error.with_traceback(frames) if chained else frames)
    finally:
        sys.settrace(None)  # `step` and `next` would otherwise go on to trace the engine


def where_is_main_thread(shell: InteractiveShell) -> str:
    """`in all_reduce (cell 7, line 2)`: the innermost line of a cell, and what that line called."""
    called = ""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    for outer, line in traceback.walk_stack(frame):
        code = outer.f_code
        if cell := shell.compile.format_code_name(code.co_filename):
            place = f"cell {cell[1].removeprefix('In[').removesuffix(']')}, line {line}"
            return f"in {called} ({place})" if called else f"at {place}"
        if code.co_name != "wrapper" and not code.co_name.startswith("_"):
            called = code.co_name
    return ""
