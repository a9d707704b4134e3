"""Telling the interrupt with which Jupyter begins a restart from the user's own."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from .patches import Kernel

_FOLLOWS_WITHIN_S = 0.2  # the server sends its request straight after the signal


class RestartWatch:
    def __init__(self, kernel: Any) -> None:
        self._asked = threading.Event()
        handlers = getattr(kernel, "control_handlers", {})
        Kernel.SHUTDOWN_REQUEST.wrap(lambda shut_down: partial(self._note, shut_down), on=handlers)

    def _note(self, shut_down: Any, stream: object, identity: object, message: Any) -> object:
        if message["content"].get("restart"):
            self._asked.set()
        return shut_down(stream, identity, message)

    def is_restarting(self) -> bool:
        return self._asked.wait(_FOLLOWS_WITHIN_S)
