"""Turning `host=` into an address, a user and key files, as `ssh` would."""

from __future__ import annotations

import getpass
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..protocol.errors import SpmdError

_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s-]\S*)@)?(?P<name>\w[\w.-]*)(?::(?P<port>[0-9]{1,5}))?"
)


@dataclass(frozen=True)
class Destination:
    alias: str
    hostname: str
    port: int
    user: str
    identity_files: tuple[Path, ...]
    identities_only: bool
    known_hosts_files: tuple[Path, ...]
    known_hosts_name: str
    timeout: float
    ssh_command: str  # what the user would type to make the same login


def resolve(host: str, config: Path | None) -> Destination:
    """Asks `ssh -G`, since paramiko's parser misses `Include` and misreads `Match`."""
    match = _HOST.fullmatch(host)
    if not match:
        raise SpmdError(f"host={host!r} is not an SSH alias or user@host[:port].")
    if config and not config.is_file():
        raise SpmdError(f"ssh_config={config} is not a file on the notebook's machine.")
    if not shutil.which("ssh"):
        raise SpmdError(
            "There is no `ssh` here to read the SSH configuration. Install OpenSSH's client."
        )
    flags = {"-F": config, "-l": match["user"], "-p": match["port"]}
    arguments = [str(word) for flag in flags.items() if flag[1] for word in flag] + [match["name"]]
    answer = subprocess.run(
        ["ssh", "-G", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if answer.returncode:
        raise SpmdError(f"The SSH configuration cannot be read:\n{answer.stderr.strip()}")
    settings: dict[str, list[str]] = {}
    for line in answer.stdout.splitlines():
        key, _, value = line.partition(" ")
        settings.setdefault(key, []).append(value)
    if "proxyjump" in settings or "proxycommand" in settings:
        raise SpmdError(
            f"{host} is reached through a ProxyJump or ProxyCommand, which jupyter_spmd cannot "
            "follow. Open a tunnel with `ssh -L`, and pass host=USER@localhost:PORT."
        )
    return _destination(host, settings, subprocess.list2cmdline(["ssh", *arguments]))


def _destination(alias: str, settings: dict[str, list[str]], ssh_command: str) -> Destination:
    def setting(key: str) -> str:
        return settings.get(key, [""])[0]

    hostname, port, user = setting("hostname"), int(setting("port")), setting("user")
    tokens = {"%": "%", "d": str(Path.home()), "h": hostname, "r": user, "u": getpass.getuser()}

    def path(text: str) -> Path:
        return Path(re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)).expanduser()

    # `ssh -G` prints these unquoted on one line, so a space may be part of a path.
    lists = f"{setting('userknownhostsfile')} {setting('globalknownhostsfile')}"
    known_hosts = re.split(r" (?=[/~]|[A-Za-z]:|__PROGRAMDATA__)", lists.strip())
    timeout = setting("connecttimeout")
    return Destination(
        alias,
        hostname,
        port,
        user,
        tuple(map(path, settings.get("identityfile", []))),
        setting("identitiesonly") == "yes",
        tuple(map(path, known_hosts)),
        setting("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        float(timeout) if timeout.isdigit() and int(timeout) else 15.0,
        ssh_command,
    )
