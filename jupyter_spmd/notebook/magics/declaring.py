"""Declaring our magics. Each reads its own line, so IPython must expand nothing there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.core import magic


def _declaring(register: Callable[[Any], Any]) -> Callable[[Callable[..., Any]], Any]:
    return lambda method: register(magic.no_var_expand(method))


line_magic = _declaring(magic.line_magic)
cell_magic = _declaring(magic.cell_magic)
line_cell_magic = _declaring(magic.line_cell_magic)
