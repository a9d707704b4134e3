"""An allocation's owner: its name if it has one, else the notebook, else the kernel."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..options.compare import NAMED
from ..protocol.records import Record

_NOTEBOOK = "notebook "


def lasting_owner(name: str | None) -> str | None:
    """An identity that survives a kernel restart. A script or a terminal has none."""
    if name:
        return NAMED + name
    if not (kernel := kernel_id()):
        return None
    namespace = sys.modules["IPython"].get_ipython().user_ns
    # Set by VS Code and by Jupyter's server.
    if notebook := namespace.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME"):
        return f"{_NOTEBOOK}{notebook}"
    return f"kernel {kernel}"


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
