"""The kernel's half of the JupyterLab extension.

Requests arrive on the kernel's control thread, which never waits here. One daemon thread publishes
whatever has changed, and each command gets a thread of its own, so that none queues behind another.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref

from IPython.core.interactiveshell import InteractiveShell

from ...client import session
from ...client.connection.requests import HubConnection, LinkLost
from ...protocol import messages
from ...protocol.errors import SpmdError
from ..display.cell_view import wishes
from ..magics import auto
from .channel import Json, Link
from .commands import carry_out
from .state import describe_allocation, describe_ranks, describe_waiting

_TICK_S = 1.0
_WATCH_LASTS_S = 150  # a page that has gone does not say so
_BUSY_POLL_S = 1.0
_IDLE_POLL_S = 5.0
_MIN_POLL_S = 0.25
_POLL_TIMEOUT_S = 20
_RANKS_PER_SLOWDOWN = 1024

_installed: weakref.WeakSet[InteractiveShell] = weakref.WeakSet()


def install(shell: InteractiveShell) -> None:
    kernel = getattr(shell, "kernel", None)
    if shell in _installed or not hasattr(kernel, "control_handlers"):
        return
    _installed.add(shell)
    link = Link(kernel)
    panel = _Panel(link, auto.installed(shell))
    link.listen(panel.receive)
    shell.events.register("pre_run_cell", lambda _: panel.note_cell(running=True))
    shell.events.register("post_run_cell", lambda _: panel.note_cell(running=False))
    threading.Thread(target=panel.serve, name="spmd-panel", daemon=True).start()


class _Panel:
    """Owns the list of watching pages, and the state that they were last sent."""

    def __init__(self, link: Link, mode: auto.AutoMagics) -> None:
        self._link, self._mode = link, mode
        self._wake = threading.Event()
        self._greet = threading.Event()  # a page wants the state, changed or not
        self._stale = threading.Event()  # the ranks have probably changed
        self._watchers: dict[str, float] = {}  # pages that show the ranks, and until when
        self._ranks: Json | None = None
        self._polled_at, self._poll_interval = -math.inf, 0.0
        self._published = describe_allocation(None) | {"ranks": None, "auto": mode.auto}

    def receive(self, page: str, request: Json) -> None:
        if request.get("action") == "expand":
            wishes.expand(request.get("rank"))
            return
        if request.get("action") != "watch":
            threading.Thread(target=self._obey, args=(request,), daemon=True).start()
            return
        now, cell = time.monotonic(), self._link.describe_cell()
        wishes.copy |= bool(cell and cell["page"] != page)
        watchers = self._watchers | {page: now + _WATCH_LASTS_S * bool(request.get("ranks"))}
        self._watchers = {page: until for page, until in watchers.items() if until > now}
        self._greet.set()
        self._wake.set()

    def note_cell(self, running: bool) -> None:
        self._link.note_cell(running)
        if self._is_watched():
            self._stale.set()
            self._wake.set()

    def serve(self) -> None:
        while True:
            self._wake.clear()
            greet = self._greet.is_set()
            if greet:
                self._greet.clear()
            wait = self._update_ranks()
            state = describe_allocation(session.default.link)
            state["ranks"] = self._ranks if state["allocation"] else None
            state["auto"] = self._mode.auto
            if self._link.has_pages:
                state |= (waiting := describe_waiting(session.default))
                state["cell"] = self._link.describe_cell() if any(waiting.values()) else None
            if greet or state != self._published:
                self._link.publish({"state": state})
                self._published = state
            self._wake.wait(min(wait, _TICK_S))

    def _is_watched(self) -> bool:
        return max(self._watchers.values(), default=0) > time.monotonic()

    def _update_ranks(self) -> float:
        """Returns the seconds until it wants to be called again."""
        link = session.default.link
        connection = link.last_connection if link else None
        if not (link and connection and connection.is_up and self._is_watched()):
            self._ranks, self._poll_interval = None, 0.0
            return math.inf
        slowdown = 1 + link.world_size / _RANKS_PER_SLOWDOWN
        interval = _MIN_POLL_S if self._stale.is_set() else self._poll_interval
        if (wait := self._polled_at + slowdown * interval - time.monotonic()) > 0:
            return wait
        self._stale.clear()
        busy = self._poll(connection) or self._link.cell_is_running
        self._polled_at = time.monotonic()
        self._poll_interval = _BUSY_POLL_S if busy else _IDLE_POLL_S
        return slowdown * self._poll_interval

    def _poll(self, connection: HubConnection) -> bool:
        """Returns whether any rank is busy. With no answer, the page shows no ranks."""
        self._ranks, request = None, messages.GetStatus(stacks=False)
        deadline = time.monotonic() + _POLL_TIMEOUT_S
        with contextlib.suppress(LinkLost, SpmdError), connection.exchange() as exchange:
            exchange.send(request)
            while connection.is_up and time.monotonic() < deadline:  # a cut has to show at once
                if frame := exchange.poll(_MIN_POLL_S):
                    report = frame.message
                    assert isinstance(report, messages.StatusReport)
                    self._ranks = describe_ranks(report)
                    return any(status.state.busy for status in report.ranks)
        return False

    def _obey(self, request: Json) -> None:
        ok, text = False, "The command failed. The kernel's log has the cause."
        try:
            ok, text = True, carry_out(request)
        except SpmdError as error:
            text = str(error)
        finally:
            self._link.publish({"outcome": {"id": request.get("id"), "ok": ok, "text": text}})
            self._stale.set()
            self._wake.set()
