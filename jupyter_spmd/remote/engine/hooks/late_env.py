"""Warning of variables that a cell or a script sets after torch has read them."""

from __future__ import annotations

import os
from typing import Any

from ...common.environment import READ_ON_IMPORT
from ..patches import Python
from ..runtime import stdio

_COMPILERS = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_DYNAMO_", "TORCH_COMPILE_")
_IN_A_CELL = (
    "this rank read {0} as it started, so changing it now affects only new processes. "
    "Pass env.{0}=... to %allocate."
)
_IN_A_SCRIPT = (
    "torch read {0} before the script began. For it to take effect, put cold or env.{0}=... "
    "before the script's name."
)


def warn_of_late_settings(in_script: bool) -> None:
    """Once for each variable, as it is set."""
    plain, pid, known = os.putenv, os.getpid(), dict(os.environ)
    warned: set[str] = set()

    def putenv(key: Any, value: Any, /) -> None:
        plain(key, value)
        name = os.fsdecode(key)
        is_news = name not in warned and known.get(name) != os.fsdecode(value)
        is_late = _is_late_for_script(name) if in_script else name in READ_ON_IMPORT
        if is_news and is_late and os.getpid() == pid:
            warned.add(name)
            stdio.warn((_IN_A_SCRIPT if in_script else _IN_A_CELL).format(name))

    Python.PUTENV.replace(putenv)  # which os.environ calls


def _is_late_for_script(name: str) -> bool:
    """Whether it would have been in time under torchrun."""
    if name.startswith("LD_") or name.endswith("_CACHE_DIR"):  # before any Python, and on each use
        return False
    return name in READ_ON_IMPORT or name.startswith(_COMPILERS)
