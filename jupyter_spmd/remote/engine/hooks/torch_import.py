"""With `cold`, a script imports torch itself, and only then can the engine adopt it."""

from __future__ import annotations

import os
from collections.abc import Callable

from .after_import import after_import

_MEETING_PLACE = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def call_afterwards(adopt: Callable[[], None]) -> None:
    pid, place = os.getpid(), {name: os.environ[name] for name in _MEETING_PLACE}

    def adopt_at_own_place(_: object) -> None:
        """The script may have chosen another MASTER_PORT by now, but our store has not moved."""
        if os.getpid() != pid:
            return
        chosen = {name: os.environ.get(name) for name in place}
        os.environ.update(place)
        adopt()
        for name, value in chosen.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

    after_import("torch", adopt_at_own_place)
