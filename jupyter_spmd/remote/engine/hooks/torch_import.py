"""torch is imported before a script starts, or with `cold` by the script itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...common.environment import READ_ON_IMPORT
from ..runtime import stdio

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
            warning = (
                f"Warning: torch read {name} before the script began. For it to take effect, put "
                f"cold or env.{name}=... before the script's name.\n"
            )
            stdio.flush()
            os.write(2, warning.encode())

    os.putenv = putenv  # which os.environ calls


def _was_read(name: str) -> bool:
    if name.startswith("LD_") or name.endswith("_CACHE_DIR"):  # before any Python, and on each use
        return False
    return name in READ_ON_IMPORT or name.startswith(_COMPILERS)


def call_afterwards(adopt: Callable[[], None]) -> None:
    sys.meta_path.insert(0, _Watcher(adopt))


class _Watcher:
    def __init__(self, adopt: Callable[[], None]) -> None:
        self._adopt, self._pid = adopt, os.getpid()
        self._place = {name: os.environ[name] for name in _MEETING_PLACE}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or os.getpid() != self._pid:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if not (spec := next(filter(None, others), None)):
            return None
        loader: Any = spec.loader
        plain = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            plain(module)
            del loader.exec_module
            sys.meta_path.remove(self)
            self._adopt_at_own_place()

        loader.exec_module = exec_module
        return spec

    def _adopt_at_own_place(self) -> None:
        """The script may have chosen another MASTER_PORT by now, but our store has not moved."""
        chosen = {name: os.environ.get(name) for name in self._place}
        os.environ.update(self._place)
        self._adopt()
        for name, value in chosen.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
