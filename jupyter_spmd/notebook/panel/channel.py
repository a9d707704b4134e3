"""Messages between this kernel and the JupyterLab extension. See docs/architecture.md.

A comm would not do: its messages queue behind a running cell, which is when they matter most.
So requests ride in the metadata of a `kernel_info_request` on the control channel, which has a
thread of its own, and news goes out as an update of a display that no front end shows. Kernels and
front ends that know nothing of this ignore both, and the server counts neither as activity.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..patches import Kernel

Json = dict[str, Any]

VERSION = 1
NAME = "jupyter_spmd"  # the key in a request's metadata, and the display's id
MIME_TYPE = "application/vnd.jupyter-spmd.panel+json"


class Link:
    """Remembers the latest request and the running cell. Any thread may publish."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._last_request: Json | None = None
        self._running_cell: Json | None = None
        self._cell_id = ""
        self._cell_lock = threading.Lock()

    def listen(self, receive: Callable[[str, Json], None]) -> None:
        """`receive` gets a page's id and its request, on the control thread. It must not block."""

        def handle(answer: Any, stream: object, identity: object, message: Json) -> object:
            request = message["metadata"].get(NAME)
            if isinstance(request, dict):
                self._last_request = message["header"]
                asyncio.get_running_loop().call_soon(self._say_still_busy)
                receive(message["header"]["session"], request)
            return answer(stream, identity, message)

        Kernel.PANEL_REQUEST.wrap(
            lambda answer: partial(handle, answer), on=self._kernel.control_handlers
        )

    def publish(self, news: Json) -> None:
        """Any thread may call this."""
        data = {MIME_TYPE: {"version": VERSION, "clock": time.time(), **news}}
        content = {"data": data, "metadata": {}, "transient": {"display_id": NAME}}
        self._send("update_display_data", content, self._last_request)

    @property
    def cell_is_running(self) -> bool:
        return self._running_cell is not None

    @property
    def has_pages(self) -> bool:
        return self._last_request is not None

    def describe_cell(self) -> Json | None:
        """So that a page which was reloaded knows where the running cell's output belongs."""
        if not (cell := self._running_cell):
            return None
        return {"request": cell["msg_id"], "page": cell["session"], "id": self._cell_id}

    def note_cell(self, running: bool) -> None:
        with self._cell_lock:
            request = self._kernel.get_parent("shell") if running else {}
            self._cell_id = request.get("metadata", {}).get("cellId", "")
            self._running_cell = request.get("header")

    def _say_still_busy(self) -> None:
        """The kernel ends every request with `idle`, which older servers and pages believe."""
        with self._cell_lock:
            if self._running_cell:
                self._send("status", {"execution_state": "busy"}, self._running_cell)

    def _send(self, kind: str, content: Json, parent: Json | None) -> None:
        self._kernel.session.send(self._kernel.iopub_socket, kind, content, parent=parent)
