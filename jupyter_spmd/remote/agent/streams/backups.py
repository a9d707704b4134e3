"""Keeping files that a sync replaces, if it was not asked for or is into the home folder."""

from __future__ import annotations

import contextlib
import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

from ....protocol.errors import SpmdError
from ....transfer import atomic_files
from ....transfer.file_copy import Entry, SyncStep, why


class Backups:
    """Remembers what syncs have sent to this node. The streams' threads call it."""

    def __init__(self, folder: Path, node_name: str) -> None:
        self._folders = (folder / "replaced" / f"{node_name}-{n}" for n in itertools.count(1))
        self._sent: dict[Path, str] = {}  # the digests of the notebook's latest versions

    def note(self, root: Path, entries: Iterable[Entry]) -> None:
        self._sent |= {root / entry.path: entry.version for entry in entries}

    def keep(self, root: Path, entries: Iterable[Entry]) -> SyncStep:
        if not (names := tuple(e.path for e in entries if self._is_original(root / e.path))):
            return SyncStep()
        folder = next(self._folders)
        for name in names:
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(root / name, folder / name)
            except OSError as error:
                raise SpmdError(
                    f"{root / name} differs from yours, and cannot be kept in {folder} "
                    f"({why(error)}), so nothing was copied or run. Move it away, or make room."
                ) from None
        return SyncStep(names, str(folder))

    def _is_original(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            sent = self._sent.get(path)
            return path.is_file() and atomic_files.digest(str(path), path.stat()) != sent
        return True
