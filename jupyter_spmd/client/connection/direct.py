"""The notebook's way to the endpoints of direct connections."""

from __future__ import annotations

import contextlib
import datetime
import socket
import sys
from functools import cached_property

from ...protocol.transfers import Endpoint, Identity
from ...transfer.direct import DirectConnection, enter_nearby
from ...transport.base import TransportError
from .requests import HubConnection
from .routes import Routes

# Below these, opening a direct connection takes longer than it saves.
_NEARBY_BYTES = 2**20
_REMOTE_BYTES = 2**24


class DirectConnector:
    """Owns the certificate, and knows if a firewall is in the way. The user's thread calls it."""

    def __init__(self, routes: Routes, is_local: bool) -> None:
        self._routes, self._is_local = routes, is_local
        self.is_nearby = is_local and sys.platform == "linux"
        self.is_possible = True
        self._has_got_through = False

    def is_worth_it(self, size: int) -> bool:
        least = _NEARBY_BYTES if self.is_nearby else _REMOTE_BYTES
        return self.is_possible and size > least and not self._routes.is_relayed

    @cached_property
    def identity(self) -> Identity | None:
        return None if self.is_nearby else make_identity(self._is_local)

    def enter(self, endpoint: Endpoint, connection: HubConnection) -> DirectConnection:
        if not self.identity:
            return enter_nearby(endpoint)
        for host in self._routes.best_first(endpoint.hosts):
            with contextlib.suppress(OSError, TransportError):
                link = socket.create_connection(self._routes.route_to(host, endpoint.port))
                direct = DirectConnection(link, lambda: connection.is_up, self._routes.note_heard)
                direct.enter(endpoint, self.identity.certificate)
                self._has_got_through = True
                return direct
        if connection.is_up and not self._has_got_through:
            self.is_possible = False  # a firewall would cost each transfer the same wait
        raise ConnectionError("the node cannot be reached")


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
