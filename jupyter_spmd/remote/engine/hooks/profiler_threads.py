"""Leaving our threads out of torch's profiles, whose tables their waits would lead."""

from __future__ import annotations

import threading
from typing import Any

from ..patches import Torch


def install() -> None:
    def wrap(parse: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> list[Any]:
            ours = {each.native_id for each in threading.enumerate() if each.name[:5] == "spmd-"}
            events = parse(*arguments, **options)
            return [e for e in events if getattr(e, "device_resource_id", 0) not in ours]

        return wrapper

    Torch.PROFILE_EVENTS.wrap(wrap)
