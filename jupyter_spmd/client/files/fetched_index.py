"""Which local files are untouched copies of the cluster's. Later kernels have to know too."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from ...transfer import atomic_files

_FILE_NAME = "spmd-fetched-v1.json"


class Fetched:
    """Owns the index file during one fetch or sync. The user's thread calls it."""

    def __init__(self) -> None:
        self._file = Path(jupyter_data_dir(), _FILE_NAME)
        self._known = self._read()  # by path: the copy's stamp, and its original's version
        self._new: dict[str, list[str]] = {}

    def original_of(self, path: Path, status: os.stat_result) -> str | None:
        stamp, original = self._known.get(str(path), ("", None))
        return original if stamp == atomic_files.stamp(status) else None

    def note(self, path: Path, original: str) -> None:
        self._new[str(path)] = [atomic_files.stamp(path.stat()), original]

    def save(self) -> None:
        if not self._new:
            return
        kept = {path: it for path, it in self._read().items() if os.path.exists(path)}
        # The files have arrived, which a full or read-only home folder does not undo.
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_files.replacing(self._file) as draft:
                draft.write_text(json.dumps(kept | self._new))

    def _read(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._file.read_text()))
        except (OSError, ValueError):
            return {}
