"""The debugger's prompt in a terminal."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from jupyter_core.paths import jupyter_data_dir

from .client import session
from .client.ui import frontend

_HISTORY_LINES = 1000


class _Terminal(frontend.Frontend):
    def read(self, prompt: str, secret: bool) -> str:
        while True:
            try:
                return super().read(prompt, secret)
            except KeyboardInterrupt:  # as in pdb, it only clears the line
                print("\n--KeyboardInterrupt-- (q leaves the debugger)")


@contextlib.contextmanager
def prompt_with_history() -> Iterator[None]:
    session.default.ui.frontend = _Terminal()
    try:
        import readline
    except ImportError:  # Windows, whose console keeps a history of its own
        yield
        return
    os.makedirs(jupyter_data_dir(), exist_ok=True)
    path = os.path.join(jupyter_data_dir(), "spmd_debug_history")
    with contextlib.suppress(OSError):
        readline.read_history_file(path)
    readline.set_history_length(_HISTORY_LINES)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            readline.write_history_file(path)
