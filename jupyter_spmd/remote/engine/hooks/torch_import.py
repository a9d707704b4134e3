"""torch is imported before a script starts, or with `cold` by the script itself."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ...common.environment import READ_ON_IMPORT
from ..patches import Python
from ..runtime import stdio
from .after_import import after_import

_COMPILERS = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_DYNAMO_", "TORCH_COMPILE_")
_MEETING_PLACE = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def warn_of_late_settings() -> None:
    """Of those that torchrun would have been in time for, as the script makes them."""
    plain, pid, known = os.putenv, os.getpid(), dict(os.environ)
    warned: set[str] = set()

    def putenv(key: Any, value: Any, /) -> None:
        plain(key, value)
        name = os.fsdecode(key)
        is_news = name not in warned and known.get(name) != os.fsdecode(value)
        if is_news and _was_read(name) and os.getpid() == pid:
            warned.add(name)
            stdio.warn(
                f"torch read {name} before the script began. For it to take effect, put "
                f"cold or env.{name}=... before the script's name."
            )

    Python.PUTENV.replace(putenv)  # which os.environ calls


def _was_read(name: str) -> bool:
    if name.startswith("LD_") or name.endswith("_CACHE_DIR"):  # before any Python, and on each use
        return False
    return name in READ_ON_IMPORT or name.startswith(_COMPILERS)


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
