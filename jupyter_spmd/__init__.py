"""Run Jupyter cells on every GPU of a SLURM allocation. Start with `%load_ext jupyter_spmd`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .client.allocation import Allocation
from .client.api import allocate, current
from .client.reports import Status
from .client.results import CellError, CellInterrupted, CellResult
from .protocol.errors import SpmdError
from .protocol.events import RankState
from .protocol.messages import RankStatus

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__version__ = "0.1.0"
__all__ = [
    "Allocation",
    "CellError",
    "CellInterrupted",
    "CellResult",
    "RankState",
    "RankStatus",
    "SpmdError",
    "Status",
    "allocate",
    "current",
]


def load_ipython_extension(shell: InteractiveShell) -> None:
    from .notebook.extension import load

    load(shell)
