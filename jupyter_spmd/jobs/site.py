"""Where allocations run: a transport, a scheduler and a state folder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..options import values
from ..options.request import Request
from ..protocol.errors import SpmdError
from ..protocol.expansion import shell_word
from ..protocol.records import Record
from ..schedulers.base import SiteScheduler
from ..schedulers.hosts.processes import PlainHost
from ..schedulers.local import LocalScheduler
from ..schedulers.slurm import sbatch
from ..transport.base import User
from ..transport.factory import make_transport
from ..transport.shell import Shell


@dataclass(frozen=True)
class Site:
    shell: Shell
    local: bool  # the notebook's machine, without SLURM
    state_dir: str
    cluster: str  # empty if it is not known
    machine: str = ""  # its own name
    has_slurm: bool = False
    open_another: Callable[[str], Site] | None = None  # a further host, by the same options

    @property
    def name(self) -> str:
        return self.shell.transport.name

    def scheduler(self, is_slurm: bool) -> SiteScheduler:
        if self.local:
            return LocalScheduler()
        return sbatch.Slurm(self.shell) if is_slurm else PlainHost(self.shell)

    def has(self, record: Record) -> bool:
        """Clusters and hosts may share a home folder."""
        if record.machine:
            return record.machine == self.machine and not self.local
        if not record.has_slurm:
            return self.local
        return self.has_slurm and (not record.cluster or self.cluster in ("", record.cluster))

    def close(self) -> None:
        _close(self.shell)


def open_site(request: Request, user: User) -> Site:
    """On `host` if there is one; else through SLURM if it is configured here; else right here."""
    host = None if (request.host or "").lower() == "local" else request.host
    shell = Shell(make_transport(host, request.ssh_config, request.ssh, user))
    try:
        local = host is None and (
            request.host is not None
            or request.scheduler == "none"
            or not (request.scheduler or sbatch.is_configured(shell))
        )
        names = list(values.variables(request.state_dir))
        folder, config, submitter, *checks = shell.run_all(
            [
                f'printf \'%s\\0%s\\0%s\' "$HOSTNAME" "$PWD" {shell_word(request.state_dir)}',
                "" if local else sbatch.SHOW_NAME,
                "command -v sbatch",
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
    machine, here, path = folder.output.split("\0")
    state_dir = (path if path.startswith("/") else f"{here}/{path}").rstrip("/")
    has_slurm = not local and (not host or not submitter.status or request.scheduler == "slurm")
    return Site(
        shell,
        local,
        state_dir,
        sbatch.cluster_name(config),
        machine,
        has_slurm,
        lambda other: open_site(replace(request, host=other), user),
    )


def uses_slurm(site: Site, request: Request) -> bool:
    return site.has_slurm and not request.hosts and request.scheduler != "none"


def _close(shell: Shell) -> None:
    shell.close()
    shell.transport.close()
