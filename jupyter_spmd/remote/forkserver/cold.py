"""The fork server for `cold`. It imports no torch, and each engine is a new Python."""

from __future__ import annotations

from ..messages.node import Warm
from .server import ForkServer


class ColdForkServer(ForkServer):
    engine_role = "script-engine"
    starts_afresh = True

    def warm_up(self) -> Warm:
        return Warm(None, False, 0)


main = ColdForkServer.main
