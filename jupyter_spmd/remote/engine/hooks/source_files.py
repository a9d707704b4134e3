"""Knowing which version of each of the user's modules a rank has imported."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from ....transfer import atomic_files
from ...common.stacks import is_library
from ..patches import Python

_SETTLED_S = 2


class Source(NamedTuple):
    path: str
    digest: str


class SourceFiles:
    """Owns the record of what was imported. Any thread that imports adds to it."""

    def __init__(self) -> None:
        self.imported: dict[str, Source] = {}  # by module
        plain = SourceFileLoader.path_stats

        def path_stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
            stats = plain(loader, path)
            if not is_library(path):
                self.imported[loader.name] = Source(path, digest_of(path))
            # A .pyc misses an edit of equal size within the same second.
            if time.time() - stats["mtime"] < _SETTLED_S:
                raise OSError  # so the loader neither reads nor writes one
            return stats

        Python.PATH_STATS.replace(path_stats)

    def in_use(self) -> dict[str, Source]:
        """Each module comes after those that it imports, as in `sys.modules`."""
        if not self.imported:
            return {}
        known = self.imported
        names = filter(known.__contains__, list(sys.modules))
        return {name: known[name] for name in names if _file_of(name) == known[name].path}

    def changed(self) -> Iterator[tuple[str, Source]]:
        """The modules whose files now differ, with what those hold."""
        for name, source in self.in_use().items():
            with contextlib.suppress(OSError):  # it is gone, so there is nothing newer
                if (now := Source(source.path, digest_of(source.path))) != source:
                    yield name, now


def _file_of(name: str) -> object:
    """A lazy module is of another type, and any look at it would load it."""
    module = sys.modules.get(name)
    return vars(module).get("__file__") if type(module) is ModuleType else None


def digest_of(path: str) -> str:
    with open(path, "rb") as file:  # NFS trusts its cache, except when a file is opened
        return atomic_files.digest(path, os.fstat(file.fileno()))
