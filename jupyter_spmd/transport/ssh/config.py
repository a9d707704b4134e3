"""Turning `host=` into the settings of a login, as `ssh` would."""

from __future__ import annotations

import getpass
import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...protocol.errors import SpmdError
from ..subprocess_stream import run_detached

_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s-]\S*)@)?"
    r"(?:(?P<name>\w[\w.+-]*)|\[(?P<address>\w*:[\w:.%]*|[0-9.]+)\])(?::(?P<port>[0-9]{1,5}))?"
)
_CONNECT_TIMEOUT_S = 15.0
_MOST_JUMPS = 10


@dataclass(frozen=True)
class Destination:
    alias: str  # as it was typed
    name: str  # that, without the user and the port
    flags: tuple[str, ...]  # with `name`, what `ssh` needs to make the same login
    settings: Mapping[str, list[str]]  # as `ssh -G` prints them, with their names in lower case
    jump: Destination | None

    def setting(self, key: str) -> str:
        """Empty if it is not set, or is `none`."""
        value = self.settings.get(key, [""])[0]
        return "" if value == "none" else value

    def is_on(self, key: str) -> bool:
        return self.setting(key) not in ("", "no", "false")

    def paths(self, key: str) -> list[Path]:
        values = self.settings.get(key, [])
        if key.endswith("knownhostsfile"):
            # These are printed unquoted on one line, so a space may be part of a path.
            values = re.split(r" (?=[/~]|[A-Za-z]:|__PROGRAMDATA__)", self.setting(key))
        return [self._path(value) for value in values if value not in ("", "none")]

    def _path(self, text: str) -> Path:
        text = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), text)
        text = text.replace("__PROGRAMDATA__", os.environ.get("PROGRAMDATA", ""))
        return Path(os.path.expanduser(self.expand(text)))

    def expand(self, text: str) -> str:
        """The tokens of ssh_config(5), which `ssh -G` leaves in some settings."""
        if "%" not in text:
            return text
        here = socket.gethostname()
        tokens = {
            "%": "%",
            "d": str(Path.home()),
            "h": self.hostname,
            "i": "0" if sys.platform == "win32" else str(os.getuid()),
            "j": self.setting("proxyjump"),
            "k": self.setting("hostkeyalias") or self.name,
            "L": here.partition(".")[0],
            "l": here,
            "n": self.name,
            "p": str(self.port),
            "r": self.user,
            "u": getpass.getuser(),
        }
        connection = "".join(tokens[letter] for letter in "lhprj").encode()
        tokens["C"] = hashlib.sha1(connection, usedforsecurity=False).hexdigest()
        return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)

    @property
    def hostname(self) -> str:
        return self.setting("hostname")

    @property
    def port(self) -> int:
        return int(self.setting("port"))

    @property
    def user(self) -> str:
        return self.settings["user"][0]

    @property
    def timeout(self) -> float:
        return float(self.setting("connecttimeout") or 0) or _CONNECT_TIMEOUT_S

    @property
    def hops(self) -> list[Destination]:
        """Every host on the way, this one last."""
        return [*(self.jump.hops if self.jump else []), self]

    @property
    def ssh_command(self) -> str:
        return subprocess.list2cmdline(["ssh", *self.flags, self.name])


def resolve(host: str, config: Path | None) -> Destination:
    """Asks `ssh -G`, since paramiko's parser misses `Include` and misreads `Match`."""
    if not _HOST.fullmatch(host):
        raise SpmdError(f"host={host!r} is not an SSH alias or user@host[:port].")
    if config and not config.is_file():
        raise SpmdError(f"ssh_config={config} is not a file on the notebook's machine.")
    if not shutil.which("ssh"):
        raise SpmdError(
            "There is no `ssh` here to read the SSH configuration. Install OpenSSH's client."
        )
    # Absolute, because `ssh` may be run again after the notebook has changed its folder.
    return _resolve(host, config and config.absolute(), through="", depth=0)


def _resolve(host: str, config: Path | None, through: str, depth: int) -> Destination:
    if not (match := _HOST.fullmatch(host)):
        raise SpmdError(f"ProxyJump {host!r} in the SSH configuration is not [user@]host[:port].")
    if depth > _MOST_JUMPS:
        raise SpmdError(
            f"The ProxyJump lines of the SSH configuration go round in a loop at {host}. "
            "Give the jump host `ProxyJump none`."
        )
    given = {"-F": config, "-l": match["user"], "-p": match["port"], "-J": through}
    flags = tuple(str(word) for flag in given.items() if flag[1] for word in flag)
    name = match["name"] or match["address"]
    answer = run_detached(["ssh", "-G", "-T", *flags, name])
    if answer.returncode:
        raise SpmdError(f"The SSH configuration cannot be read:\n{answer.stderr.strip()}")
    settings: dict[str, list[str]] = {}
    for line in answer.stdout.splitlines():
        key, _, value = line.partition(" ")
        settings.setdefault(key.lower(), []).append(value)
    direct = Destination(host, name, flags, settings, None)
    if not (jumps := direct.expand(direct.setting("proxyjump"))):
        return direct
    earlier, _, last = jumps.rpartition(",")
    return Destination(host, name, flags, settings, _resolve(last, config, earlier, depth + 1))
