"""What the node's disks offer: paths, and modules that could be imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import all_suffixes

from . import static_attributes


def paths(prefix: str) -> Iterator[str]:
    folder, start = os.path.split(prefix)
    for entry in _entries(os.path.expanduser(folder), start):
        if start or not entry.name.startswith("."):
            yield prefix + entry.name[len(start) :] + ("/" if os.path.isdir(entry) else "")


def modules(package: str, prefix: str) -> set[str]:
    """Within a package, or at the top. Nothing is imported to find them."""
    known = (name.rpartition(".") for name in (*list(sys.modules), *sys.builtin_module_names))
    names = {name for parent, _, name in known if parent == package}
    for folder in _folders(package):
        for entry in _entries(folder, prefix):
            name, dot, suffix = entry.name.partition(".")
            if dot + suffix in all_suffixes() or (not dot and os.path.isdir(entry)):
                names.add(name)
    return {name for name in names if name.isidentifier() and not name.endswith("__")}


def _folders(package: str) -> Iterable[str]:
    if not package:
        return list(sys.path)
    if type(own := static_attributes.own_members(sys.modules.get(package)).get("__path__")) is list:
        return own
    parent, _, name = package.rpartition(".")
    return [os.path.join(folder, name) for folder in _folders(parent)]


def _entries(folder: str, prefix: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder or ".") as entries:
            return [entry for entry in entries if entry.name.startswith(prefix)]
    except (OSError, ValueError):  # what was typed is no folder that can be read
        return []
