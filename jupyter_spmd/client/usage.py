"""The ranks' memory and GPU use while a cell runs."""

from __future__ import annotations

import contextlib
import threading
import time

from ..protocol.errors import SpmdError
from ..protocol.messages import GetStatus, RankStatus, StatusReport
from .connection import HubConnection, LinkLost

_INTERVAL_S = 2.0
_RANKS_PER_S = 500  # a larger world is asked less often


class Usage:
    """Asks in a thread, since the answer waits for every node, and the output must not."""

    def __init__(self, connection: HubConnection) -> None:
        self._connection = connection
        self._latest: tuple[RankStatus, ...] = ()
        self._due: float | None = 0.0  # None while it is asking

    def latest(self) -> tuple[RankStatus, ...]:
        if self._due is not None and time.monotonic() >= self._due and self._connection.is_up:
            self._due = None
            threading.Thread(target=self._ask, name="spmd-usage", daemon=True).start()
        return self._latest

    def _ask(self) -> None:
        with contextlib.suppress(LinkLost, SpmdError):  # the cell itself will say so
            request = GetStatus(places=False, stacks=False)
            self._latest = self._connection.call(request, StatusReport).ranks
        self._due = time.monotonic() + max(_INTERVAL_S, len(self._latest) / _RANKS_PER_S)
