"""pdb on a rank's last failure."""

from __future__ import annotations

import sys

from IPython.core.debugger import Pdb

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
