"""Whose an allocation is: its name's, else the notebook's, else the kernel's."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..schedulers.differences import NAMED


def lasting_owner(name: str | None) -> str | None:
    """An identity that survives a kernel restart. A script or a terminal has none."""
    if name:
        return NAMED + name
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None or getattr(shell, "kernel", None) is None:
        return None
    # Set by VS Code and by Jupyter's server.
    if notebook := shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME"):
        return f"notebook {notebook}"
    from ipykernel import get_connection_file

    return f"kernel {Path(get_connection_file()).stem.removeprefix('kernel-')}"
