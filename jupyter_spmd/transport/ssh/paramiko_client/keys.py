"""The keys and certificates that a login may offer, from files and from the agent."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko import Message, PKey

from ..config import Destination
from ..prompts import Conversation
from .ssh_agent import Agent

CERTIFICATE = "-cert-v01@openssh.com"
_OPENSSH_KEY = re.compile(rb"-----BEGIN OPENSSH PRIVATE KEY-----(.*?)-----END", re.DOTALL)
_MAGIC = b"openssh-key-v1\0"
_UNREADABLE = (OSError, ValueError, UnsupportedAlgorithm, paramiko.SSHException)
# How many fields of a certificate, after its nonce, are those of the key.
_KEY_FIELDS = {"ssh-ed25519": 1, "sk-ecdsa-sha2-nistp256": 3}

# By the hash of the file. For as long as the kernel lives, as in an agent.
_unlocked: dict[bytes, PKey] = {}

Sign = Callable[[bytes, str], "bytes | None"]


@dataclass(frozen=True)
class Identity:
    label: str
    public: bytes  # a key or a certificate
    sign: Sign  # given the data and the algorithm; None if it cannot, and then a note says why

    @property
    def kind(self) -> str:
        return _kind(self.public)


def _kind(public: bytes) -> str:
    return Message(public).get_binary().decode(errors="replace")


def plain_key(public: bytes) -> bytes:
    """The key that a certificate is for. A key is its own."""
    if not (kind := _kind(public)).endswith(CERTIFICATE):
        return public
    kind, fields = kind.removesuffix(CERTIFICATE), Message(public)
    fields.get_binary(), fields.get_binary()
    key = Message().add_string(f"{kind}@openssh.com" if kind.startswith("sk-") else kind)
    for _ in range(_KEY_FIELDS.get(kind, 2)):
        key.add_string(fields.get_binary())
    return key.asbytes()


class Identities:
    """Remembers the keys that one login has given up on. The thread that logs in calls it."""

    def __init__(
        self, host: Destination, agent: Agent, conversation: Conversation, notes: list[str]
    ) -> None:
        self._host, self._agent, self._conversation, self._notes = host, agent, conversation, notes
        self._given_up: set[Path] = set()

    def __iter__(self) -> Iterator[Identity]:
        """As in `ssh`, what the agent holds comes before files, which may need a passphrase."""
        host, held = self._host, self._agent.keys()
        configured = host.paths("identityfile")
        keys = [Path(str(file).removesuffix("-cert.pub")) for file in configured]
        files = {file: _public_half(file) for file in [*keys, *configured]}
        beside = [Path(f"{str(file).removesuffix('.pub')}-cert.pub") for file in files]
        certificates = {
            public: file
            for file in [*(host.paths("certificatefile") or beside), *files]
            if (public := _read_public(file)) and _kind(public).endswith(CERTIFICATE)
        }

        def with_certificates(key: Identity) -> Iterator[Identity]:
            for public, file in certificates.items():
                if plain_key(public) == key.public:
                    yield Identity(str(file), public, key.sign)
            yield key

        named = {public: str(file) for file, public in files.items() if public}
        named |= {public: str(file) for public, file in certificates.items()}
        for public in sorted(held, key=lambda public: plain_key(public) not in named):
            if public in named or not host.is_on("identitiesonly"):
                label = named.get(public) or f"the agent's key {held[public]}".rstrip()
                sign = functools.partial(self._sign_by_agent, label, public)
                yield from with_certificates(Identity(label, public, sign))
        for file, known in files.items():
            if known in held or _read_public(file) or not file.is_file():
                continue
            # Only an old PEM file with no .pub beside it has to be unlocked before it is offered.
            if not known and (key := self._load(file)):
                known = key.asbytes()
            if known:
                sign = functools.partial(self._sign_by_file, file)
                yield from with_certificates(Identity(str(file), known, sign))

    def _sign_by_agent(self, label: str, public: bytes, data: bytes, how: str) -> bytes | None:
        if _kind(public).startswith("sk-"):
            self._conversation.involve_user("a touch of your security key")
            self._conversation.tell(f"Touch your security key for {label}.")
        if not (signature := self._agent.sign(public, data, how)):
            self._notes.append(f"the agent would not sign with {label}")
        return signature

    def _sign_by_file(self, file: Path, data: bytes, how: str) -> bytes | None:
        if _kind(_public_half(file) or b"").startswith("sk-"):
            self._notes.append(f"{file} is a hardware (FIDO) key, which needs ssh=openssh")
            return None
        key = self._load(file)
        return key.sign_ssh_data(data, how).asbytes() if key else None

    def _load(self, file: Path) -> PKey | None:
        if file in self._given_up:
            return None
        try:
            digest = hashlib.sha256(text := file.read_bytes()).digest()
            if not _is_locked(text):
                return _parse(text, None)
            if key := _unlocked.get(digest) or self._unlock(file, text):
                return _unlocked.setdefault(digest, key)
        except _UNREADABLE:
            self._notes.append(f"{file} is not a key that paramiko can read, so try ssh=openssh")
        self._given_up.add(file)
        return None

    def _unlock(self, file: Path, text: bytes) -> PKey | None:
        if self._host.is_on("batchmode"):
            self._notes.append(f"{file} has a passphrase and BatchMode is on, so use ssh-add")
            return None
        for _ in range(int(self._host.setting("numberofpasswordprompts"))):
            if not (passphrase := self._conversation.ask(f"Enter passphrase for key '{file}':")):
                break
            with contextlib.suppress(ValueError):
                return _parse(text, passphrase.encode())
            self._conversation.tell("That passphrase is wrong.")
        self._notes.append(f"{file} was not unlocked")
        return None


def _parse(text: bytes, passphrase: bytes | None) -> PKey:
    key: object
    if _OPENSSH_KEY.search(text):
        key = serialization.load_ssh_private_key(text, passphrase)
    else:
        key = serialization.load_pem_private_key(text, passphrase)
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    if isinstance(key, ed25519.Ed25519PrivateKey):  # paramiko takes these only as a file
        clear = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        return paramiko.Ed25519Key.from_private_key(io.StringIO(clear.decode()))
    raise UnsupportedAlgorithm(type(key).__name__)


def _header(text: bytes) -> tuple[bytes, bytes] | None:
    """The cipher and the public key, which OpenSSH's own format keeps in the clear."""
    if not (match := _OPENSSH_KEY.search(text)):
        return None
    fields = Message(base64.b64decode(match[1]).removeprefix(_MAGIC))
    cipher = fields.get_binary()
    fields.get_binary(), fields.get_binary(), fields.get_int()
    return cipher, fields.get_binary()


def _is_locked(text: bytes) -> bool:
    header = _header(text)
    return header[0] != b"none" if header else b"ENCRYPTED" in text


def _read_public(file: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        kind, data = file.read_text(errors="replace").split()[:2]
        if _kind(public := base64.b64decode(data)) == kind:
            return public
    return None


def _public_half(file: Path) -> bytes | None:
    with contextlib.suppress(*_UNREADABLE):
        if public := _read_public(file):
            return public
        if header := _header(text := file.read_bytes()):
            return header[1]
        if not _is_locked(text):
            return _parse(text, None).asbytes()
    return _read_public(Path(f"{file}.pub"))
