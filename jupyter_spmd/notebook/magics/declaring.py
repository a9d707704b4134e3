"""Declaring our magics. Each reads its own line, so IPython must expand nothing there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.core import magic

from ...client.ui.interrupts import interruptible


def _declaring(register: Callable[[Any], Any]) -> Callable[[Callable[..., Any]], Any]:
    def declare(method: Callable[..., Any]) -> Any:
        return register(magic.no_var_expand(interruptible(method, f"%{method.__name__}")))

    return declare


line_magic = _declaring(magic.line_magic)
line_cell_magic = _declaring(magic.line_cell_magic)
