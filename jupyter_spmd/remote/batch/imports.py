"""Making imports find the snapshot wherever they would find the code that it was taken of."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path


def python_path(code: Path, source: str, given: str) -> str:
    """PYTHONPATH, with the snapshot ahead of its entries and of editable installs."""
    entries = list(filter(None, given.split(os.pathsep)))
    backups = [Path(source).resolve(), Path.cwd()]
    copies = (
        code / path.relative_to(original)
        for path in (Path(entry).resolve() for entry in (*entries, *sys.path, *_installed(code)))
        for original in backups
        if path.is_relative_to(original)
    )
    found = dict.fromkeys(str(copy) for copy in copies if copy.is_dir())
    return os.pathsep.join([*found, *entries])


def _installed(code: Path) -> Iterator[str]:
    """The folders that import hooks, which are not on `sys.path`, find its packages in."""
    for package in (*code.glob("*/__init__.py"), *code.glob("src/*/__init__.py")):
        name = package.parent.name
        is_new = name.isidentifier() and name not in sys.modules
        if is_new and (spec := find_spec(name)) and spec.has_location:
            yield str(Path(str(spec.origin)).parents[1])
