"""Logging in with paramiko, which runs a thread for each host on the way."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from ....protocol.errors import SpmdError
from ...base import ByteStream, TransportError
from ...subprocess_stream import Child
from ...timed_call import Attempt, call_within
from ..askpass import is_readable
from ..config import Destination
from ..login import SHELL_COMMAND, Login, Session, SessionRefused
from ..prompts import Conversation
from ..tcp import dial, unreachable
from ..watch_login import watch_login
from .buffering import BufferedLink
from .host_keys import KnownHost
from .keys import CERTIFICATE
from .userauth import Authentication

_WINDOW_BYTES = 8 * 2**20  # with more, sshd spends its time on moving its own buffer
_PACKET_BYTES = 256 * 2**10
_KEEPALIVE_S = 30
_CLOSE_S = 1
_NETWORK_ERRORS = (OSError, EOFError, paramiko.SSHException)
_PROHIBITED = 1

# paramiko logs a traceback for each failure that it also raises, and we report those ourselves.
_LOG = logging.getLogger(__name__)
_LOG.addHandler(logging.NullHandler())
_LOG.propagate = False


class _Connection(paramiko.Transport):
    """To one host."""

    def __init__(self, link: Any, host: Destination, known: KnownHost) -> None:
        self.link = link = BufferedLink(link) if isinstance(link, socket.socket) else link
        super().__init__(link, _WINDOW_BYTES, _PACKET_BYTES)
        self.set_log_channel(_LOG.name)
        self.farewell = ""
        self.banner_timeout = self.handshake_timeout = host.timeout
        # A channel that paramiko gave up on would stay open on the server. Callers keep the time.
        self.channel_timeout = threading.TIMEOUT_MAX
        self.clear_to_send_timeout = threading.TIMEOUT_MAX

        def allowed(names: Any, setting: str) -> list[str]:
            listed = host.setting(setting).split(",")
            return [name for name in names if {name, name.removesuffix("@libssh.org")} & {*listed}]

        options = self.get_security_options()
        keys = [name + suffix for suffix in ("", CERTIFICATE) for name in options.key_types]
        self._key_order = tuple(sorted(allowed(keys, "hostkeyalgorithms"), key=known.rank))
        ciphers = allowed(options.ciphers, "ciphers")
        options.ciphers = sorted(ciphers, key=lambda name: "gcm" not in name)  # the fastest
        options.digests = allowed(options.digests, "macs")
        options.kex = allowed(options.kex, "kexalgorithms")

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self._key_order  # paramiko's own always has certificates last

    def _parse_disconnect(self, message: paramiko.Message) -> None:
        message.get_int()
        self.farewell = message.get_binary().decode(errors="replace")

    def tunnel(self, host: str, port: int) -> paramiko.Channel:
        return self.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0))


class ParamikoClient:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def borrow(self) -> None:
        return None

    def log_in(self, conversation: Conversation) -> Login:
        with contextlib.ExitStack() as parts:
            connection: _Connection | None = None
            for host in self._destination.hops:
                known = KnownHost(host)
                link = _link(host, connection, conversation, parts)
                connection = _Connection(link, host, known)
                parts.callback(connection.close)
                _shake_hands(connection, host)
                known.verify(connection.get_remote_server_key(), conversation)
                _authenticate(connection, host, conversation)
                connection.set_keepalive(_KEEPALIVE_S)
            assert connection
            return _Login(connection, parts.pop_all())


def _link(
    host: Destination,
    jump: _Connection | None,
    conversation: Conversation,
    parts: contextlib.ExitStack,
) -> socket.socket | _Channel:
    if jump:
        return _jump(host, jump)
    if not (command := host.expand(host.setting("proxycommand"))):
        return parts.enter_context(dial(host))
    if host.is_on("proxyusefdpass"):
        raise SpmdError(f"{host.alias} has ProxyUseFdpass, which paramiko lacks. Pass ssh=openssh.")
    shell = [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {command}"]
    proxy = watch_login(
        command if sys.platform == "win32" else shell, host, conversation, _has_greeted
    )
    parts.callback(proxy.close)
    return proxy.socket


def _has_greeted(proxy: Child) -> bool:
    with contextlib.suppress(OSError):
        return is_readable(proxy.socket, 0) and bool(proxy.socket.recv(1, socket.MSG_PEEK))
    return False


def _jump(host: Destination, jump: _Connection) -> _Channel:
    tunnel = functools.partial(jump.tunnel, host.hostname, host.port)
    try:
        return _Channel(call_within(host.timeout, tunnel, paramiko.Channel.close))
    except _NETWORK_ERRORS as error:
        if getattr(error, "code", None) == _PROHIBITED and host.jump:
            raise SpmdError(
                f"{host.jump.alias} forbids forwarding to {host.hostname}:{host.port}. "
                f"Check HostName and ProxyJump; `{host.ssh_command}` has to work."
            ) from error
        raise unreachable(host, getattr(error, "text", error)) from error


def _shake_hands(connection: _Connection, host: Destination) -> None:
    try:
        connection.start_client(timeout=host.timeout)
        if not connection.initial_kex_done:  # paramiko returns quietly when its time is up
            raise TimeoutError("timed out")
    except IncompatiblePeer as error:
        raise SpmdError(
            f"paramiko has no algorithm in common with {host.alias} ({error}). Pass ssh=openssh."
        ) from error
    except _NETWORK_ERRORS as error:
        raise unreachable(host, connection.farewell or error) from error


def _authenticate(connection: _Connection, host: Destination, conversation: Conversation) -> None:
    authentication = Authentication(connection, host, conversation)
    try:
        authentication.run()
    except _NETWORK_ERRORS as error:
        if connection.farewell:
            raise authentication.refusal(connection.farewell) from error
        raise TransportError(
            f"The connection to {host.alias} ended in mid-login: {str(error) or 'it was closed'}. "
            "Servers wait only a minute or two for an answer. Try again."
        ) from error


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except paramiko.SSHException as error:
        raise ConnectionError(getattr(error, "text", None) or str(error)) from error


class _Channel:
    """A byte stream. It is also all of a socket that paramiko needs, to log in through it."""

    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel
        self.send, self.settimeout = channel.send, channel.settimeout
        self._unread = memoryview(b"")
        self._link: Any = getattr(channel.get_transport(), "link", None)

    @property
    def _closed(self) -> bool:
        return bool(self._channel.closed)

    def sendall(self, data: bytes, /) -> None:
        with _plain_errors():
            channel, rest = self._channel, memoryview(data)
            can_gather = (
                isinstance(self._link, BufferedLink) and len(data) > channel.out_max_packet_size
            )
            while rest:
                # No more than the server has room for, as it makes more only once that has come.
                room = min(channel.out_window_size, _PACKET_BYTES) if can_gather else 0
                with self._link.gathering() if room else contextlib.nullcontext():
                    rest = rest[self._send(rest[: room or channel.out_max_packet_size]) :]

    def _send(self, data: memoryview) -> int:
        rest, most = data, self._channel.out_max_packet_size  # paramiko would copy all that is left
        while rest:
            if not (count := self._channel.send(bytes(rest[:most]))):
                raise ConnectionError("the channel is closed")
            rest = rest[count:]
        return len(data)

    def recv(self, size: int, /) -> bytes:
        with _plain_errors():  # all at once, as paramiko moves whatever a read leaves
            unread = self._unread or memoryview(self._channel.recv(_WINDOW_BYTES))
        self._unread = unread[size:]
        return bytes(unread[:size])

    def close(self) -> None:
        # Telling the server blocks while the network is cut and the socket is full.
        Attempt(self._channel.close).ends_within(_CLOSE_S)

    def why_ended(self) -> Exception:
        self._channel.status_event.wait(_CLOSE_S)
        said = self._channel.recv_stderr(2**16) if self._channel.recv_stderr_ready() else b""
        return EOFError(said[-500:].decode(errors="replace"))


class _Login:
    """Owns the connection to each host on the way. Any thread may open a channel."""

    def __init__(self, connection: _Connection, parts: contextlib.ExitStack) -> None:
        self._connection, self._parts = connection, parts

    def is_open(self) -> bool:
        return self._connection.is_active()

    def ping(self) -> bool:
        with contextlib.suppress(*_NETWORK_ERRORS):
            self._connection.global_request("keepalive@openssh.com")  # a refusal is an answer
            return self.is_open()
        return False

    def open_session(self) -> Session:
        with _plain_errors():
            try:
                channel = self._connection.open_session()
            except paramiko.SSHException:
                if self.is_open():
                    raise SessionRefused from None
                raise
            # As `ssh`, it does not wait for the answer. A refusal closes the channel.
            channel._wait_for_event = lambda: None  # type: ignore[attr-defined]
            channel.exec_command(SHELL_COMMAND)
        return _Channel(channel)

    def open_tunnel(self, host: str, port: int) -> ByteStream:
        with _plain_errors():
            return _Channel(self._connection.tunnel(host, port))

    def close(self) -> None:
        self._parts.close()
