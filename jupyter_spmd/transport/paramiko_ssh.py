"""A cluster's login node, over paramiko. Threads: paramiko's own, and two for each route."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator

import paramiko
from paramiko.pkey import UnknownKeyType

from ..protocol.errors import SpmdError
from . import host_keys
from .base import ByteStream, TransportError
from .ssh_config import Destination

_WINDOW_BYTES = 64 * 2**20
_PACKET_BYTES = 256 * 2**10
_KEEPALIVE_S = 30
_SHELL_TIMEOUT_S = 120
_NETWORK_ERRORS = (OSError, EOFError, paramiko.SSHException)

# paramiko logs a traceback for each failure that it also raises, and we report those ourselves.
_LOG = logging.getLogger(__name__)
_LOG.addHandler(logging.NullHandler())
_LOG.propagate = False


class ParamikoTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.name = destination.alias
        self._session: paramiko.Transport | None = None

    def log_in(self) -> None:
        self._login()

    def open_shell(self) -> ByteStream:
        try:
            channel = self._login().open_session(timeout=self._destination.timeout)
            channel.set_combine_stderr(True)
            channel.settimeout(_SHELL_TIMEOUT_S)
            channel.exec_command("bash -l")  # reads alike in every login shell, and sets PATH up
        except _NETWORK_ERRORS as error:
            self.close()
            raise TransportError(f"{self.name} did not start a shell: {error}") from error
        return channel

    def route(self, host: str, port: int) -> tuple[str, int]:
        try:
            channel = self._login().open_channel(
                "direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=self._destination.timeout
            )
        except _NETWORK_ERRORS as error:
            raise TransportError(f"{host}:{port}: {getattr(error, 'text', error)}") from error
        listener = socket.create_server(("127.0.0.1", 0))
        address: tuple[str, int] = listener.getsockname()
        threading.Thread(target=_bridge, args=(listener, channel), daemon=True).start()
        return address

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def _login(self) -> paramiko.Transport:
        if self._session and self._session.is_active():
            return self._session
        target = self._destination
        try:
            with contextlib.ExitStack() as on_failure:
                connection = socket.create_connection(
                    (target.hostname, target.port), target.timeout
                )
                on_failure.enter_context(connection)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                session = paramiko.Transport(connection, _WINDOW_BYTES, _PACKET_BYTES)
                on_failure.callback(session.close)
                self._shake_hands(session)
                self._authenticate(session)
                on_failure.pop_all()
        except _NETWORK_ERRORS as error:
            cause = getattr(error, "strerror", None) or str(error) or "the connection was closed"
            raise TransportError(
                f"Cannot reach {self.name} at {target.hostname}:{target.port}: {cause}. "
                f"Check the name and your network or VPN; `{target.ssh_command}` has to work."
            ) from error
        session.set_keepalive(_KEEPALIVE_S)
        self._session = session
        return session

    def _shake_hands(self, session: paramiko.Transport) -> None:
        known = host_keys.known_keys(self._destination)
        trusted = {key.algorithm for key in known if not key.revoked}
        if "ssh-rsa" in trusted:
            trusted |= {"rsa-sha2-512", "rsa-sha2-256"}
        options = session.get_security_options()
        # A server has several keys. Ask for one that we know, or it would look changed.
        options.key_types = sorted(options.key_types, key=lambda name: name not in trusted)
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)  # the fastest
        session.set_log_channel(_LOG.name)
        session.start_client(timeout=self._destination.timeout)
        host_keys.verify(self._destination, known, session.get_remote_server_key())

    def _authenticate(self, session: paramiko.Transport) -> None:
        target, notes = self._destination, list[str]()
        who = f"{target.user}@{target.hostname}"
        with contextlib.closing(paramiko.Agent()) as agent:
            for source, key in self._keys(agent, notes):
                try:
                    further = session.auth_publickey(target.user, key)
                except paramiko.BadAuthenticationType as refusal:
                    further = refusal.allowed_types
                except paramiko.AuthenticationException:
                    notes.append(f"{source} was refused")
                    if session.is_active():
                        continue
                    break  # the server's limit on attempts
                if not further:
                    return
                raise SpmdError(
                    f"{self.name} asks for {' or '.join(further)} to log in {who}, and "
                    "jupyter_spmd logs in by key alone. Use a host that accepts a key, or run "
                    "Jupyter on the login node."
                )
        raise SpmdError(
            f"{self.name} accepted no key for {who}: {'; '.join(notes) or 'no key was found'}. "
            f"Check User and IdentityFile in the SSH configuration; `{target.ssh_command}` has to "
            "work without a password."
        )

    def _keys(self, agent: paramiko.Agent, notes: list[str]) -> Iterator[tuple[str, paramiko.PKey]]:
        """The configured keys, then the agent's others unless IdentitiesOnly forbids them."""
        held = {key.get_base64(): key for key in agent.get_keys()}
        for file in self._destination.identity_files:
            public = file if file.suffix == ".pub" else file.with_name(file.name + ".pub")
            words = public.read_text(errors="replace").split() if public.is_file() else []
            if len(words) > 1 and words[1] in held:
                yield str(file), held.pop(words[1])
            elif file.is_file():
                try:
                    key = paramiko.PKey.from_path(file)
                except (TypeError, paramiko.PasswordRequiredException):
                    notes.append(f"{file} has a passphrase, so add it to the agent with ssh-add")
                except (OSError, ValueError, paramiko.SSHException, UnknownKeyType):
                    notes.append(f"{file} is not a key that paramiko can read")
                else:
                    yield str(file), key
        if not self._destination.identities_only:
            yield from ((f"the agent's {key.get_name()} key", key) for key in held.values())


def _bridge(listener: socket.socket, channel: paramiko.Channel) -> None:
    """Join the first connection to `channel`. What crosses it is encrypted end to end."""
    listener.settimeout(_SHELL_TIMEOUT_S)
    with contextlib.suppress(*_NETWORK_ERRORS), contextlib.closing(channel):
        with listener:
            connection, _ = listener.accept()
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_copy, args=(connection, channel), daemon=True).start()
            _copy(channel, connection)


def _copy(source: socket.socket | paramiko.Channel, sink: socket.socket | paramiko.Channel) -> None:
    with contextlib.suppress(*_NETWORK_ERRORS):
        while data := source.recv(_PACKET_BYTES):
            sink.sendall(data)
    with contextlib.suppress(*_NETWORK_ERRORS):
        sink.shutdown(socket.SHUT_RDWR)
        sink.close()
