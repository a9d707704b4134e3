"""The ranks' memory and GPU use while a cell runs."""

from __future__ import annotations

import contextlib
import threading
import time

from ...protocol.errors import SpmdError
from ...protocol.messages import GetStatus, StatusReport
from ...protocol.usage import Usage
from ..connection.requests import HubConnection, LinkLost

_INTERVAL_S = 2.0
_RANKS_PER_S = 500  # a larger world is asked less often
_MOST_EXACT = 32  # ranks


class UsageWatch:
    """Asks in a thread, since the answer waits for every node, and the output must not."""

    def __init__(self, connection: HubConnection, world_size: int) -> None:
        self._connection, self._world_size = connection, world_size
        self._latest = Usage()
        self._due: float | None = 0.0  # None while it is asking

    def latest(self) -> Usage:
        if self._due is not None and time.monotonic() >= self._due and self._connection.is_up:
            self._due = None
            threading.Thread(target=self._ask, name="spmd-usage", daemon=True).start()
        return self._latest

    def _ask(self) -> None:
        with contextlib.suppress(LinkLost, SpmdError):  # the cell itself will say so
            request = GetStatus(places=False, stacks=False, pooled=self._world_size > _MOST_EXACT)
            self._latest = self._connection.call(request, StatusReport).usage()
        self._due = time.monotonic() + max(_INTERVAL_S, self._world_size / _RANKS_PER_S)
