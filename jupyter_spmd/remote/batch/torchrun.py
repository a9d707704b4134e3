"""torchrun, less its own tracebacks, which on every node would bury the script's."""

from __future__ import annotations

from pathlib import Path

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from .failure import ending, fail


def main(folder: str, node: str, *arguments: str) -> None:
    try:
        run(parse_args(arguments))
    except ChildFailedError as error:
        rank, first = error.get_first_failure()
        fail(Path(folder), node, ending(f"rank {rank}", first.exitcode), first.exitcode)
    except SignalException as stop:
        fail(Path(folder), node, "", -stop.sigval)
