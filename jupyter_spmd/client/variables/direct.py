"""The notebook's way to the endpoints of direct connections."""

from __future__ import annotations

import contextlib
import datetime
import socket
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from ...protocol.errors import SpmdError
from ...protocol.streams import DialPort
from ...protocol.transfers import Endpoint, Identity
from ...transfer.direct import DirectConnection, enter_nearby
from ...transfer.streams import StreamBroken
from ...transport.base import TransportError
from ..connection.requests import HubConnection
from ..connection.streams import NodeStreams

# Up to these sizes a payload goes in one message, as a connection would take longer to open.
_NEARBY_BYTES = 2**20
_REMOTE_BYTES = 2**22
MESSAGE_TIMEOUT_S = 240  # for such a message on a slow link
_TRIES = 3

T = TypeVar("T")


class DirectConnector:
    """Owns the certificate, and knows if a firewall is in the way. The user's thread calls it."""

    def __init__(self, node_streams: NodeStreams) -> None:
        self._node_streams, self.link = node_streams, node_streams.link
        self.is_nearby = self.link.job.record.local and sys.platform == "linux"
        self.is_firewalled = self._has_got_through = False

    @property
    def message_bytes(self) -> int:
        return _NEARBY_BYTES if self.is_nearby else _REMOTE_BYTES

    @cached_property
    def identity(self) -> Identity | None:
        return None if self.is_nearby else make_identity(self.link.job.record.is_on_one_machine)

    def enter(self, endpoint: Endpoint, rank: int, connection: HubConnection) -> DirectConnection:
        """An endpoint on that rank's node, by a route of its own or else through the hub."""
        if not (identity := self.identity):
            return enter_nearby(endpoint)
        routes = self.link.routes

        def over(carrier: socket.socket) -> DirectConnection:
            direct = DirectConnection(carrier, lambda: connection.is_up, routes.note_heard)
            return direct.enter(endpoint, identity.certificate)

        is_blocked = self.is_firewalled or routes.is_relayed
        hosts = [] if is_blocked else routes.best_first(endpoint.hosts)
        for _, route in routes.open_to(hosts, endpoint.port, []):
            with contextlib.suppress(OSError, TransportError):
                direct = over(socket.create_connection(route))
                self._has_got_through = True
                return direct
        # A firewall would cost each transfer the same wait.
        self.is_firewalled |= connection.is_up and not (is_blocked or self._has_got_through)
        ours, theirs = socket.socketpair()
        request = DialPort(node=rank // self.link.procs, port=endpoint.port)
        threading.Thread(target=self._relay, args=(theirs, request), daemon=True).start()
        return over(ours)

    def _relay(self, carrier: socket.socket, request: DialPort) -> None:
        with carrier, contextlib.suppress(StreamBroken):  # the other end then finds it closed
            self._node_streams.splice_to_port(carrier, request)


def retrying(
    attempt: Callable[[], T], connection: HubConnection, position: Callable[[], int] = int
) -> T:
    """A try does not count if it has got further, or if the whole link is down."""
    tries_left = _TRIES
    while True:
        before = position()
        try:
            return attempt()
        except OSError as error:
            if not (tries_left := tries_left - (position() <= before and connection.is_up)):
                raise SpmdError(
                    f"The connection to the node keeps breaking ({error}), so nothing was changed. "
                    "See %spmd_status, and try again."
                ) from None


def make_identity(is_local: bool) -> Identity:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "jupyter_spmd")])
    # It is trusted for being this very one, so no clock has a say.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *always
    ).sign(key, hashes.SHA256())
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Identity(certificate.public_bytes(pem).decode(), private.decode(), is_local)
