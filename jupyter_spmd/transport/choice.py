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
from .openssh import OpenSshClient
from .ssh import SshTransport


def make_transport(host: str | None, config: str | None, client: str, user: User) -> Transport:
    if host is None:
        if sys.platform == "win32":
            raise SpmdError("Ranks cannot run on Windows itself. Pass host=, or use WSL.")
        return LocalTransport()
    env = {"HOME": str(Path.home()), **os.environ}
    destination = ssh_config.resolve(host, Path(expand(config, env)) if config else None)
    if client == "openssh":
        return SshTransport(destination, OpenSshClient(destination), user)
    from .paramiko_ssh import ParamikoClient  # slow to import, and often not needed

    return SshTransport(destination, ParamikoClient(destination), user)
