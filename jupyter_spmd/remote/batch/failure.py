"""Telling the notebook why a node's part of the job failed."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NoReturn

from ...protocol import records


def ending(who: str, status: int) -> str:
    return f"{who} ended with " + (f"status {status}." if status > 0 else f"signal {-status}.")


def fail(folder: Path, node: str, problem: str, status: int) -> NoReturn:
    """A node's first report stands. An empty one says that the cause is elsewhere."""
    if not (report := folder / f"{records.ERROR_PREFIX}{node}").exists():
        report.write_text(problem and f"{node}: {problem}\n")
    sys.exit(status if status > 0 else 128 - status)
