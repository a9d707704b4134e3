"""One module for each contender. Its docstring says in which form it runs, and why."""

from .base import Contender
from .ipyparallel import Ipyparallel
from .jupyter_distributed import JupyterDistributed
from .monarch import Monarch
from .nbdistributed import Nbdistributed
from .spmd import Spmd
from .torchrun import Torchrun

CONTENDERS: tuple[type[Contender], ...] = (
    Spmd,
    Ipyparallel,
    Monarch,
    Nbdistributed,
    JupyterDistributed,
    Torchrun,
)
