"""Checking a server's key against known_hosts."""

from __future__ import annotations

import base64
import subprocess
from dataclasses import dataclass
from pathlib import Path

from paramiko import PKey

from ..protocol.errors import SpmdError
from .ssh_config import Destination


@dataclass(frozen=True)
class KnownKey:
    algorithm: str
    data: str
    file: Path
    revoked: bool


def known_keys(destination: Destination) -> list[KnownKey]:
    """Asks `ssh-keygen`, which reads the wildcards and markers that paramiko's loader does not."""
    keys = []
    for file in filter(Path.is_file, destination.known_hosts_files):
        command = ["ssh-keygen", "-F", destination.known_hosts_name, "-f", str(file)]
        found = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        for words in map(str.split, found.stdout.splitlines()):
            if revoked := words[:1] == ["@revoked"]:
                del words[0]
            if len(words) >= 3 and words[0][0] not in "#@":
                keys.append(KnownKey(words[1], words[2], file, revoked))
    return keys


def verify(destination: Destination, known: list[KnownKey], offered: PKey) -> None:
    data = base64.b64encode(offered.asbytes()).decode()
    matches = [key for key in known if key.data == data]
    name, shown = destination.alias, f"{offered.get_name()} {offered.fingerprint}"
    if revoked := [key for key in matches if key.revoked]:
        raise SpmdError(
            f"The host key of {name} ({shown}) is revoked in {revoked[0].file}. "
            "Ask the cluster's administrators."
        )
    if matches:
        return
    if expected := [key for key in known if not key.revoked]:
        raise SpmdError(
            f"The host key of {name} has changed: it offers {shown}, which is not the key in "
            f"{expected[0].file}. Someone may be intercepting the connection, so nothing was sent. "
            "If the cluster's administrators confirm the new key, run "
            f'`ssh-keygen -f "{expected[0].file}" -R "{destination.known_hosts_name}"`, '
            f"then `{destination.ssh_command}`."
        )
    raise SpmdError(
        f"The host key of {name} ({shown}) is not in known_hosts. "
        f"Run `{destination.ssh_command}` once in a terminal to check and accept it."
    )
