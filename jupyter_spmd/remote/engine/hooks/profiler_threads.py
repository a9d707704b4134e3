"""Leaving our threads out of torch's profiles, whose tables their waits would lead."""

from __future__ import annotations

import threading
from typing import Any

from ..patches import Torch

_IDLE_THREAD = 2**64 - 1  # torch cannot name one that did nothing during the profile


def install() -> None:
    def wrap(parse: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> list[Any]:
            ours = {each.native_id for each in threading.enumerate() if each.name[:5] == "spmd-"}
            events = (each for each in parse(*arguments, **options) if each.thread != _IDLE_THREAD)
            return [e for e in events if getattr(e, "device_resource_id", 0) not in ours]

        return wrapper

    Torch.PROFILE_EVENTS.wrap(wrap)
