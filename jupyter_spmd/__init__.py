"""Run Jupyter cells on every GPU of a SLURM allocation. Start with `%load_ext jupyter_spmd`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .client.allocation import Allocation
from .client.batch.job import BatchJob, cancel
from .client.batch.submit import submit, submitted
from .client.cells.results import CellError, CellInterrupted, CellResult
from .client.diagnosis.results import Diff, Profile
from .client.session import allocate, current
from .client.status import Status
from .jobs.batch.status import BatchState, BatchStatus
from .protocol.errors import SpmdError
from .protocol.events import RankState
from .protocol.findings import Finding, RankProfile
from .protocol.messages import RankStatus

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__version__ = "0.1.0"
__all__ = [
    "Allocation",
    "BatchJob",
    "BatchState",
    "BatchStatus",
    "CellError",
    "CellInterrupted",
    "CellResult",
    "Diff",
    "Finding",
    "Profile",
    "RankProfile",
    "RankState",
    "RankStatus",
    "SpmdError",
    "Status",
    "allocate",
    "cancel",
    "current",
    "submit",
    "submitted",
]


def load_ipython_extension(shell: InteractiveShell) -> None:
    from .notebook.extension import load

    load(shell)
