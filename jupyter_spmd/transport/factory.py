"""Which way to reach a host."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..protocol.errors import SpmdError
from ..protocol.expansion import expand
from .base import Transport, User
from .local import LocalTransport
from .ssh import config as ssh_config
from .ssh.login import SshTransport
from .ssh.openssh import OpenSshClient


def make_transport(host: str | None, config: str | None, client: str, user: User) -> Transport:
    if host is None:
        if sys.platform == "win32":
            raise SpmdError("Ranks cannot run on Windows itself. Pass host=, or use WSL.")
        return LocalTransport()
    env = {"HOME": str(Path.home()), **os.environ}
    destination = ssh_config.resolve(host, Path(expand(config, env)) if config else None)
    if client == "openssh":
        return SshTransport(destination, OpenSshClient(destination), user)
    from .ssh.paramiko_client.client import ParamikoClient  # slow to import, and often not needed

    return SshTransport(destination, ParamikoClient(destination), user)
