"""The template for `cold`. It imports no torch, and each engine is a new Python."""

from __future__ import annotations

from ..messages.node import Warm
from .server import Template


def main(channel_fd: str, handover_fd: str) -> None:
    if child := ColdTemplate(int(channel_fd), int(handover_fd)).serve():
        child()


class ColdTemplate(Template):
    engine_role = "script-engine"
    starts_afresh = True

    def warm_up(self) -> Warm:
        return Warm(None, False, 0)
