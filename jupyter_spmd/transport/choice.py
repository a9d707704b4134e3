"""Which way to reach a host."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..protocol.errors import SpmdError
from ..protocol.expansion import expand
from . import ssh_config
from .base import Transport, User
from .local import LocalTransport


def make_transport(host: str | None, config: str | None, client: str, user: User) -> Transport:
    if host is None:
        if sys.platform == "win32":
            raise SpmdError("Ranks cannot run on Windows itself. Pass host=, or use WSL.")
        return LocalTransport()
    from .paramiko_ssh import ParamikoTransport  # slow to import, and often not needed

    env = {"HOME": str(Path.home()), **os.environ}
    return ParamikoTransport(
        ssh_config.resolve(host, Path(expand(config, env)) if config else None)
    )
