"""Noticing that the notebook has a newer version of a module than the ranks' folder has."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ...output.transcript import Transcript
from ...protocol.codec import from_fields
from ...protocol.work import ImportedCode
from ...transfer import atomic_files
from ..connection.streams import NodeStreams
from ..ui.progress import some
from . import script_sync


class EditedCode:
    """Owns the ranks' latest list of the modules that they have imported. User's thread only."""

    def __init__(self, node_streams: NodeStreams) -> None:
        self._node_streams, self._synced = node_streams, node_streams.synced
        self.imported = ImportedCode()
        self._digests: dict[Path, str] = {}  # of the ranks' versions, by the file here
        self._warned: set[tuple[Path, str]] = set()

    def before_cell(self, quiet: bool) -> None:
        """With autoreload on, copy edits to files that the ranks had as they were here."""
        if self.imported.reloads:
            code = [path for path in self._synced if path.suffix == ".py"]
            edited = {path for path, stamp in _stamps(code) if stamp != self._synced[path]}
            for source, folder in self._places() if edited else ():
                if within := {path for path in edited if path.is_relative_to(source)}:
                    script_sync.send_edits(self._node_streams, source, folder, within, quiet)
                    edited -= within
        self._compare()

    def after_cell(self, transcript: Transcript) -> None:
        for text in filter(None, transcript.results.values()):
            self.imported, self._digests = from_fields(ImportedCode, json.loads(text)), {}
            places = self._places()
            for file in self.imported.files:
                name = PurePosixPath(file.path)
                paths = (s / name.relative_to(f) for s, f in places if name.is_relative_to(f))
                # With equal stamps it is the very same file, which the ranks watch themselves.
                if (found := next(_stamps(list(paths)), None)) and found[1] != file.stamp:
                    self._digests[found[0]] = file.digest
            self._compare()

    def _places(self) -> list[tuple[Path, str]]:
        """Folders here, each with its place in the working folder. The latest sync is first."""
        places = list(reversed(self._node_streams.places.items()))
        with contextlib.suppress(OSError):  # the notebook's folder has been deleted
            places.append((Path.cwd().resolve(), "."))
        return places

    def _compare(self) -> None:
        stale = []
        for path, stamp in _stamps(list(self._digests)):
            if stamp == self._synced.get(path) or (path, stamp) in self._warned:
                continue
            with contextlib.suppress(OSError):
                if atomic_files.digest(str(path), path.stat()) == self._digests[path]:
                    self._synced[path] = stamp
                else:
                    self._warned.add((path, stamp))
                    stale.append(os.path.relpath(path))
        if stale:
            print(
                f"Warning: the ranks have another version of {some(stale)} than this notebook. "
                "%spmd_sync copies yours."
            )


def _stamps(paths: list[Path]) -> Iterator[tuple[Path, str]]:
    for path in paths:
        with contextlib.suppress(OSError):  # it is not here, so there is nothing to compare
            yield path, atomic_files.stamp(path.stat())
