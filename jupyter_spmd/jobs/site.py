"""Where allocations run: a transport, a scheduler and a state folder."""

from __future__ import annotations

from dataclasses import dataclass

from ..options import values
from ..options.request import Request
from ..protocol.errors import SpmdError
from ..protocol.expansion import shell_word
from ..schedulers.base import SiteScheduler
from ..schedulers.local import LocalScheduler
from ..schedulers.slurm import sbatch
from ..transport.base import User
from ..transport.factory import make_transport
from ..transport.shell import Shell


@dataclass(frozen=True)
class Site:
    shell: Shell
    local: bool  # without SLURM
    state_dir: str
    cluster: str  # empty if it is not known

    @property
    def name(self) -> str:
        return self.shell.transport.name

    @property
    def scheduler(self) -> SiteScheduler:
        return LocalScheduler() if self.local else sbatch.Slurm(self.shell)

    def close(self) -> None:
        _close(self.shell)


def open_site(request: Request, user: User) -> Site:
    """On `host` if there is one; else through SLURM if it is configured here; else right here."""
    host = None if (request.host or "").lower() == "local" else request.host
    shell = Shell(make_transport(host, request.ssh_config, request.ssh, user))
    try:
        local = host is None and (request.host is not None or not sbatch.is_configured(shell))
        names = list(values.variables(request.state_dir))
        folder, config, *checks = shell.run_all(
            [
                f"printf '%s\\0%s' \"$PWD\" {shell_word(request.state_dir)}",
                "" if local else sbatch.SHOW_NAME,
                *(f"[[ ${{{name}+set}} ]]" for name in names),
            ]
        )
        for name, check in zip(names, checks, strict=True):
            if check.status:
                raise SpmdError(
                    f"${name} is not set on {shell.transport.name}. Write state_dir= out."
                )
    except BaseException:
        _close(shell)
        raise
    here, path = folder.output.split("\0")
    state_dir = (path if path.startswith("/") else f"{here}/{path}").rstrip("/")
    return Site(shell, local, state_dir, sbatch.cluster_name(config))


def _close(shell: Shell) -> None:
    shell.close()
    shell.transport.close()
