"""Direct connections, which carry a large pull or push past the hub.

CURVE is slow, and the hub would copy each byte twice more. Within one machine the connection is a
Unix socket. Otherwise it is TLS 1.3, and the caller trusts one certificate, which the notebook
made. Either way each end then shows a random token that it has learnt through the hub.

A listener has a thread, and so has each connection to it. All failures are OSErrors.
"""

from __future__ import annotations

import contextlib
import hmac
import io
import secrets
import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..protocol.transfers import Endpoint, Identity

_GREETING = b"."  # `ssh -W` shows that it is through only by what the far end says
_LOOPBACK = "127.0.0.1"
_PIECE_BYTES = 2**18  # encrypted at a time, so that it stays in the processor's cache
_WAKE_S = 0.2  # Windows delivers an interrupt only between waits
_HANDSHAKE_S = 10
_STALL_S = 60
_MAX_STRANGERS = 16

T = TypeVar("T")


class DirectConnection(io.RawIOBase):
    """`is_hopeful` is asked while nothing moves."""

    def __init__(
        self,
        connection: socket.socket,
        is_hopeful: Callable[[], bool] = lambda: True,
        on_bytes: Callable[[], object] = lambda: None,
    ) -> None:
        self._socket, self.is_hopeful, self._on_bytes = connection, is_hopeful, on_bytes
        self._tls: ssl.SSLObject | None = None
        self.patience: float = _HANDSHAKE_S
        connection.settimeout(_WAKE_S)
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            self.patience = _STALL_S  # hundreds of ranks may be calling at once
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _PIECE_BYTES)

    def enter(self, endpoint: Endpoint, certificate: str = "") -> DirectConnection:
        """The caller's handshake. If it fails, the direct connection is closed."""
        try:
            if certificate:
                self._receive(bytearray(len(_GREETING)))
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname = False
                context.load_verify_locations(cadata=certificate)
                self._encrypt(context, is_server=False)
            self.write(endpoint.token.encode())
            if not certificate:  # which would have shown who is there
                self._expect(endpoint.answer)
        except BaseException:
            self.close()
            raise
        self.patience = _STALL_S
        return self

    def admit(self, endpoint: Endpoint, context: ssl.SSLContext | None) -> None:
        if context:
            self.write(_GREETING)
            self._encrypt(context, is_server=True)
        self._expect(endpoint.token)
        if not context:
            self.write(endpoint.answer.encode())
        self.patience = float("inf")  # whoever opened the endpoint closes it

    def _expect(self, word: str) -> None:
        if not hmac.compare_digest(self.take(len(word)), word.encode()):
            raise ConnectionRefusedError("the other end is a stranger")

    def _encrypt(self, context: ssl.SSLContext, is_server: bool) -> None:
        """Through memory, as an SSLSocket makes system calls for each 16 kB."""
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._sealed = memoryview(bytearray(_PIECE_BYTES))
        self._tls = context.wrap_bio(self._in, self._out, is_server)
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self._send(self._out.read())
                self._fill()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """At least one byte. Both ends know how many are due, so an end is an error."""
        if not self._tls:
            return self._receive(buffer)
        view, done = memoryview(buffer), 0
        while done < len(view):
            try:
                count: Any = self._tls.read(len(view) - done, view[done:])
            except ssl.SSLWantReadError:
                if done:
                    break
                self._fill()
                continue
            if not count:
                raise ConnectionResetError("the connection was closed")
            done += count
        return done

    def take(self, size: int) -> bytes:
        view, done = memoryview(bytearray(size)), 0
        while done < size:
            done += self.readinto(view[done:])
        return bytes(view)

    def write(self, data: Any) -> int:
        if not self._tls:
            self._send(data)
            return len(data)
        for start in range(0, len(data), _PIECE_BYTES):
            self._tls.write(data[start : start + _PIECE_BYTES])
            self._send(self._out.read())
        return len(data)

    def _fill(self) -> None:
        self._in.write(self._sealed[: self._receive(self._sealed)])

    def _receive(self, buffer: Any) -> int:
        if not (count := self._patiently(self._socket.recv_into, buffer)):
            raise ConnectionResetError("the connection was closed")
        self._on_bytes()
        return count

    def _send(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._patiently(self._socket.send, rest) :]

    def _patiently(self, call: Callable[[Any], T], buffer: Any) -> T:
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return call(buffer)
            except TimeoutError as error:  # with a number, it is the connection that has timed out
                if error.errno or time.monotonic() > deadline or not self.is_hopeful():
                    raise

    def break_off(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        super().close()


def enter_nearby(endpoint: Endpoint) -> DirectConnection:
    direct = DirectConnection(connection := socket.socket(socket.AF_UNIX))
    try:
        connection.settimeout(_STALL_S)
        connection.connect(f"\0{endpoint.hosts[0]}")
        connection.settimeout(_WAKE_S)
    except BaseException:
        direct.close()
        raise
    return direct.enter(endpoint)


class Listener:
    """Calls `serve` for each caller who knows its endpoint."""

    def __init__(
        self,
        serve: Callable[[DirectConnection], object],
        identity: Identity | None = None,
        own_addresses: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """With no identity, it is for this machine alone, which has to run Linux."""
        self._serve, self._context = serve, _server_context(identity) if identity else None
        if identity:
            hosts = (_LOOPBACK,) if identity.is_local else tuple(own_addresses())
            self._socket = socket.create_server((_LOOPBACK * identity.is_local, 0))
            port = self._socket.getsockname()[1]
        else:
            hosts, port = (f"jupyter_spmd-{secrets.token_hex(8)}",), 0
            self._socket = socket.create_server(
                f"\0{hosts[0]}", family=socket.AF_UNIX, backlog=4096
            )
        self._socket.settimeout(_WAKE_S)
        self.endpoint = Endpoint(hosts, port, secrets.token_hex(16), secrets.token_hex(16))
        self._closed = False
        self._strangers = threading.Semaphore(_MAX_STRANGERS)
        self._callers: dict[DirectConnection, threading.Thread] = {}
        self._thread = threading.Thread(target=self._accept, name="spmd-endpoint", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        with self._socket, contextlib.suppress(OSError, RuntimeError):  # out of files or threads
            while self._strangers.acquire() and not self._closed:
                try:
                    direct = DirectConnection(self._socket.accept()[0], lambda: not self._closed)
                except (TimeoutError, ConnectionError):
                    self._strangers.release()
                    continue
                thread = threading.Thread(target=self._attend, args=(direct,), daemon=True)
                self._callers[direct] = thread
                thread.start()

    def _attend(self, direct: DirectConnection) -> None:
        with direct, contextlib.suppress(OSError):
            try:
                direct.admit(self.endpoint, self._context)
            finally:
                self._strangers.release()
            self._serve(direct)
        del self._callers[direct]

    def close(self) -> None:
        """Afterwards no other thread is in `serve`."""
        self._closed = True
        self._strangers.release()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for direct, thread in self._callers.copy().items():
            if thread is not threading.current_thread() and thread.is_alive():
                direct.break_off()
                thread.join()


def _server_context(identity: Identity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    with tempfile.NamedTemporaryFile("w") as file:  # ssl reads keys from nowhere else
        file.write(identity.key + identity.certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context
