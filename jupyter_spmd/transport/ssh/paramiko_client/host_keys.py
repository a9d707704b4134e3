"""Checking a server's key or certificate against known_hosts, and adding to it."""

from __future__ import annotations

import base64
import contextlib
import fnmatch
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from paramiko import HostKeys, PKey

from ....protocol.errors import SpmdError
from ...subprocess_stream import run_detached
from ..config import Destination
from ..prompts import Conversation
from .keys import CERTIFICATE

_AUTHORITY, _REVOKED = "@cert-authority", "@revoked"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class _Line:
    marker: str
    algorithm: str
    data: str
    file: Path


class KnownHost:
    """Holds one host's lines of known_hosts. The thread that logs in calls it."""

    def __init__(self, host: Destination) -> None:
        self._host = host
        self._bare_name = host.setting("hostkeyalias") or host.hostname
        has_port = host.port != 22 and not host.setting("hostkeyalias")
        self._name = f"[{host.hostname}]:{host.port}" if has_port else self._bare_name
        self._lines = self._look_up(self._name)
        # Like `ssh`, take the word of a line without the port, but never call its key changed.
        has_key = any(line.marker != _REVOKED for line in self._lines)
        self._portless = self._look_up(self._bare_name) if has_port and not has_key else []

    def _look_up(self, name: str) -> list[_Line]:
        """Asks `ssh-keygen`, which reads the wildcards and markers that paramiko does not."""
        files = self._host.paths("userknownhostsfile") + self._host.paths("globalknownhostsfile")
        lines = []
        for file in filter(Path.is_file, files):
            found = run_detached(["ssh-keygen", "-F", name, "-f", str(file)])
            for words in map(str.split, found.stdout.splitlines()):
                marker = words.pop(0) if words and words[0].startswith("@") else ""
                if len(words) >= 3 and not words[0].startswith("#"):
                    lines.append(_Line(marker, words[1], words[2], file))
        return lines

    def _marked(self, marker: str) -> dict[str, _Line]:
        return {line.data: line for line in self._lines + self._portless if line.marker == marker}

    def rank(self, algorithm: str) -> int:
        """A server has several keys. Ask first for one that we know, or it would look changed."""
        if algorithm.endswith(CERTIFICATE):
            return 0 if self._marked(_AUTHORITY) else 3
        kind = "ssh-rsa" if algorithm.startswith("rsa-") else algorithm
        return 1 if any(line.algorithm == kind for line in self._marked("").values()) else 2

    def verify(self, key: PKey, conversation: Conversation) -> None:
        host, shown = self._host, f"{key.get_name()} {key.fingerprint}"
        if host.is_on("nohostauthenticationforlocalhost") and host.hostname in _LOOPBACK:
            return
        self._refuse_revoked(key.get_name(), key.get_base64(), shown)
        flaw = self._flaw_of_certificate(key, shown) if key.public_blob else ""
        if flaw is None or key.get_base64() in self._marked(""):
            return
        if expected := [line for line in self._lines if not line.marker]:
            raise SpmdError(
                f"The host key of {host.alias} has changed: it offers {shown}, which is not the "
                f"key in {expected[0].file}. Someone may be intercepting the connection, so "
                "nothing was sent. If the cluster's administrators confirm the new key, run "
                f'`ssh-keygen -f "{expected[0].file}" -R "{self._name}"` and try again.'
            )
        self._meet(
            key,
            f"The host key of {host.alias} ({shown}) is not in known_hosts{flaw}.",
            conversation,
        )

    def _refuse_revoked(self, kind: str, data: str, shown: str) -> None:
        files = [line.file] if (line := self._marked(_REVOKED).get(data)) else []
        files += [file for file in self._host.paths("revokedhostkeys") if _lists(file, kind, data)]
        if files:
            raise SpmdError(
                f"The host key of {self._host.alias} ({shown}) is revoked in {files[0]}. "
                "Ask the cluster's administrators."
            )

    def _flaw_of_certificate(self, key: PKey, shown: str) -> str | None:
        assert key.public_blob
        kind, data = key.public_blob.key_type, base64.b64encode(key.public_blob.key_blob).decode()
        self._refuse_revoked(kind, data, shown)
        try:
            certificate = serialization.load_ssh_public_identity(f"{kind} {data}".encode())
            assert isinstance(certificate, serialization.SSHCertificate)
            certificate.verify_cert_signature()
            authority = certificate.signature_key().public_bytes(
                serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
            )
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return ", and paramiko cannot verify its certificate (ssh=openssh may)"
        authority_kind, authority_data = authority.decode().split()
        self._refuse_revoked(authority_kind, authority_data, shown)
        names = [name.decode(errors="replace") for name in certificate.valid_principals]
        if authority_data not in self._marked(_AUTHORITY):
            return ", nor is the authority that certified it"
        if certificate.type is not serialization.SSHCertificateType.HOST:
            return ", and its certificate is not a host's"
        if certificate.critical_options:
            return ", and its certificate has conditions that are not understood"
        if not certificate.valid_after <= time.time() < certificate.valid_before:
            return ", and its certificate has expired or is not valid yet"
        if names and not any(fnmatch.fnmatchcase(self._bare_name, name) for name in names):
            return f", and its certificate is not for {self._bare_name}"
        return None

    def _meet(self, key: PKey, news: str, conversation: Conversation) -> None:
        host, policy = self._host, self._host.setting("stricthostkeychecking")
        if host.setting("knownhostscommand") or host.is_on("verifyhostkeydns"):
            news += " Only ssh=openssh consults KnownHostsCommand and DNS."
        if policy in ("true", "yes") or (policy == "ask" and host.is_on("batchmode")):
            rule = "BatchMode" if policy == "ask" else "StrictHostKeyChecking"
            raise SpmdError(
                f"{news} {rule} forbids asking about it. Check and accept it once in a terminal: "
                f"`{host.ssh_command} -o StrictHostKeyChecking=ask -o BatchMode=no`."
            )
        if policy == "ask":
            question = "Are you sure you want to continue connecting (yes/no/[fingerprint])?"
            answer = conversation.ask(f"{news}\n{question}", secret=False).strip()
            while answer.lower() not in ("yes", "no", "") and not answer.startswith("SHA256:"):
                answer = conversation.ask("Please type yes, no or the fingerprint:", False).strip()
            if answer.lower() != "yes" and answer != key.fingerprint:
                raise SpmdError(
                    f"The host key of {host.alias} was not accepted, so nothing was sent. "
                    "The cluster's administrators can tell you its fingerprint."
                )
        for file in host.paths("userknownhostsfile")[:1]:
            try:
                self._remember(key, file)
            except OSError as error:
                conversation.tell(f"The host key could not be added to {file}: {error.strerror}.")

    def _remember(self, key: PKey, file: Path) -> None:
        name = HostKeys.hash_host(self._name) if self._host.is_on("hashknownhosts") else self._name
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_unfinished = file.is_file() and file.read_bytes()[-1:] not in (b"", b"\n")
        with file.open("a") as lines:
            lines.write(
                ("\n" if is_unfinished else "") + f"{name} {key.get_name()} {key.get_base64()}\n"
            )


def _lists(file: Path, kind: str, data: str) -> bool:
    """A list of keys, or a KRL. As in `ssh`, one that cannot be read revokes every key."""
    with contextlib.suppress(OSError):
        if not (content := file.read_bytes()).startswith(b"SSHKRL"):
            return data.encode() in content.split()
        with tempfile.TemporaryDirectory() as folder:
            (key := Path(folder, "key.pub")).write_text(f"{kind} {data}\n")
            return run_detached(["ssh-keygen", "-Q", "-f", str(file), str(key)]).returncode != 0
    return True
