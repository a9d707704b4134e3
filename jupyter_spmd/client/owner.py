"""An allocation's owner: its name if it has one, else the notebook, else the kernel."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil

from ..options.compare import NAMED
from ..protocol.records import Record

_NOTEBOOK = "notebook "


def lasting_owner(name: str | None) -> str | None:
    """An identity that survives a kernel restart. A script or a terminal has none."""
    if name:
        return NAMED + name
    if not (kernel := kernel_id()):
        return None
    return f"{_NOTEBOOK}{notebook}" if (notebook := notebook_path()) else f"kernel {kernel}"


def notebook_path() -> str:
    """As it was when the kernel started. VS Code and Jupyter's server say it."""
    namespace = sys.modules["IPython"].get_ipython().user_ns if kernel_id() else None
    if namespace is None:
        return ""
    return str(namespace.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", ""))


def as_ours(record: Record) -> Record:
    """With what tells this notebook from a later one of the same name."""
    if record.owner.startswith(NAMED):
        return record
    # After a rename the path is out of date, and may lead to another notebook.
    is_known = record.kernel == kernel_id() and record.notebook_file
    return record if is_known else replace(record, kernel=kernel_id(), notebook_file=_inode())


def is_anothers(record: Record) -> bool:
    """Whether it has this notebook's path, but belongs to one that has since been renamed."""
    if record.kernel in ("", kernel_id()):
        return False
    with contextlib.suppress(OSError):
        siblings = _notebook_file().parent.glob("*.ipynb")
        others = {each.stat().st_ino for each in siblings} - {_inode()}
        if record.notebook_file in others:
            return True
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    files = (Path(word).stem for words in commands for word in words if word.endswith(".json"))
    return any(file.removeprefix("kernel-") == record.kernel for file in files)


def _notebook_file() -> Path:
    path = Path(notebook_path())
    return path if path.is_absolute() else Path(path.name)


def _inode() -> int:
    with contextlib.suppress(OSError):
        return _notebook_file().stat().st_ino if notebook_path() else 0
    return 0


def kernel_id() -> str:
    ipython = sys.modules.get("IPython")
    if getattr(ipython and ipython.get_ipython(), "kernel", None) is None:
        return ""
    from ipykernel import get_connection_file

    return Path(get_connection_file()).stem.removeprefix("kernel-")


def vanished_notebook(record: Record) -> str:
    """The name of the notebook that made it, if that has since been renamed, moved or deleted."""
    path = Path(record.owner.removeprefix(_NOTEBOOK))
    is_gone = record.owner.startswith(_NOTEBOOK) and not (path.exists() or Path(path.name).exists())
    return path.name if is_gone else ""
