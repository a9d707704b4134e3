"""Where allocations run: a transport, a scheduler and a state folder."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ..protocol.errors import SpmdError
from ..protocol.expansion import expand, shell_word
from ..transport import ssh_config
from ..transport.base import Transport
from ..transport.local import LocalTransport
from ..transport.shell import Shell
from . import slurm
from .base import Scheduler
from .local import LocalScheduler
from .request import Request


@dataclass(frozen=True)
class Site:
    shell: Shell
    local: bool  # without SLURM
    state_dir: str

    @property
    def name(self) -> str:
        return self.shell.transport.name

    @property
    def scheduler(self) -> Scheduler:
        return LocalScheduler() if self.local else slurm.Slurm(self.shell)

    def close(self) -> None:
        _close(self.shell)


def open_site(request: Request) -> Site:
    """On `host` if there is one; else through SLURM if it is configured here; else right here."""
    host = None if (request.host or "").lower() == "local" else request.host
    shell = Shell(_transport(host, request.ssh_config))
    try:
        local = host is None and (request.host is not None or not slurm.is_configured(shell))
        folder = shell.run(f"printf '%s\\0%s' \"$PWD\" {shell_word(request.state_dir)}").output
    except BaseException:
        _close(shell)
        raise
    here, path = folder.split("\0")
    return Site(shell, local, (path if path.startswith("/") else f"{here}/{path}").rstrip("/"))


def _close(shell: Shell) -> None:
    shell.close()
    shell.transport.close()


def _transport(host: str | None, config: str | None) -> Transport:
    if host is None:
        if sys.platform == "win32":
            raise SpmdError("Ranks cannot run on Windows itself. Pass host=, or use WSL.")
        return LocalTransport()
    from ..transport.paramiko_ssh import ParamikoTransport  # slow to import, and often not needed

    env = {"HOME": str(Path.home()), **os.environ}
    return ParamikoTransport(
        ssh_config.resolve(host, Path(expand(config, env)) if config else None)
    )
