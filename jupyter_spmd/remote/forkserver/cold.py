"""The fork server for `cold`. It imports no torch, and each engine is a new Python."""

from __future__ import annotations

from ..messages.node import Warm
from .server import ForkServer


def main(channel_fd: str, handover_fd: str) -> None:
    if child := ColdForkServer(int(channel_fd), int(handover_fd)).serve():
        child()


class ColdForkServer(ForkServer):
    engine_role = "script-engine"
    starts_afresh = True

    def warm_up(self) -> Warm:
        return Warm(None, False, 0)
