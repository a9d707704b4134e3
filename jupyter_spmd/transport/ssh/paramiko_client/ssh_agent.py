"""Asking the SSH agent for its keys and signatures.

paramiko's own client ignores IdentityAgent, and knows certificates only as their plain keys.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from typing import Any

from paramiko import Message, SSHException
from paramiko.agent import get_agent_connection

from ..config import Destination
from ..prompts import APPROVAL_TIMEOUT_S

_LIST, _KEYS, _SIGN, _SIGNATURE = 11, 12, 13, 14
_RSA_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}


class Agent:
    """One that is absent or broken has no keys."""

    def __init__(self, host: Destination) -> None:
        self._connection: Any = None
        self._timeout = host.timeout
        with contextlib.suppress(OSError, SSHException):
            self._connect(host)

    def _connect(self, host: Destination) -> None:
        chosen = host.settings.get("identityagent", ["SSH_AUTH_SOCK"])[0]
        if chosen == "none":
            return
        if sys.platform == "win32":
            self._connection = get_agent_connection()  # Pageant, or OpenSSH's service
            return
        if chosen == "SSH_AUTH_SOCK" or (chosen.startswith("$") and "{" not in chosen):
            path = os.environ.get(chosen.removeprefix("$"))
        else:
            path = str(host.paths("identityagent")[0])
        if path:
            self._connection = socket.socket(socket.AF_UNIX)
            self._connection.connect(path)

    def keys(self) -> dict[bytes, str]:
        """Each public key or certificate, with its comment."""
        if not (reply := self._call(Message(), _LIST, _KEYS, self._timeout)):
            return {}
        return {
            reply.get_binary(): reply.get_binary().decode(errors="replace")
            for _ in range(reply.get_int())
        }

    def sign(self, public: bytes, data: bytes, algorithm: str) -> bytes | None:
        request = Message()
        request.add_string(public).add_string(data).add_int(_RSA_FLAGS.get(algorithm, 0))
        reply = self._call(request, _SIGN, _SIGNATURE, APPROVAL_TIMEOUT_S)
        return reply.get_binary() if reply else None

    def _call(self, request: Message, kind: int, expected: int, timeout: float) -> Message | None:
        if not self._connection:
            return None
        packet = Message().add_string(bytes([kind]) + request.asbytes()).asbytes()
        try:
            if isinstance(self._connection, socket.socket):
                self._connection.settimeout(timeout)
                self._connection.sendall(packet)
            else:
                self._connection.send(packet)
            reply = self._read(int.from_bytes(self._read(4), "big"))
        except (OSError, EOFError, SSHException):
            self.close()
            return None
        return Message(reply[1:]) if reply[:1] == bytes([expected]) else None

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
