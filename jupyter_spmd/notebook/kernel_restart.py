"""Telling the interrupt with which Jupyter begins a restart from the user's own."""

from __future__ import annotations

import threading
from typing import Any

_FOLLOWS_WITHIN_S = 0.2  # the server sends its request straight after the signal
_REQUEST = "shutdown_request"


class RestartWatch:
    def __init__(self, kernel: Any) -> None:
        self._asked = threading.Event()
        handlers = getattr(kernel, "control_handlers", {})
        if shut_down := handlers.get(_REQUEST):

            def handle(stream: object, identity: object, message: dict[str, Any]) -> object:
                if message["content"].get("restart"):
                    self._asked.set()
                return shut_down(stream, identity, message)

            handlers[_REQUEST] = handle

    def is_restarting(self) -> bool:
        return self._asked.wait(_FOLLOWS_WITHIN_S)
