"""Removing what old allocations have left in the state folder, which may be under a quota."""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path

from ...protocol import records

KEPT_FOR_S = 30 * 86400


def remove_old_files(bundle: Path) -> None:
    """The folders of allocations that have ended, and the code that no job can still run."""
    state, limit = bundle.parents[1], time.time() - KEPT_FOR_S
    with contextlib.suppress(OSError):  # a later allocation tries again
        for folder in state.glob("allocations/*"):
            if folder.stat().st_mtime < limit and _has_ended(folder, limit):
                shutil.rmtree(folder, ignore_errors=True)
        # A running hub imports from its zip, and so does a job that is queued or requeued.
        patterns = ("allocations/*", "allocations/*/host-*", "runs/*")
        live = (
            file.parent for each in patterns for file in state.glob(f"{each}/{records.SECRETS}")
        )
        scripts = b"".join((folder / records.SCRIPT).read_bytes() for folder in live)
        for old in bundle.parent.glob("jupyter_spmd-*.zip"):
            if old != bundle and old.stat().st_mtime < limit and old.name.encode() not in scripts:
                old.unlink()


def _has_ended(folder: Path, limit: float) -> bool:
    files = list(folder.rglob("*"))
    is_ours = any(file.name == records.RECORD for file in files)
    return is_ours and all(f.name != records.SECRETS and f.lstat().st_mtime < limit for f in files)
