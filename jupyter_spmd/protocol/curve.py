"""Authenticated, encrypted ZeroMQ sockets.

Both CURVE key pairs derive from the allocation's secret, so knowing it is the one credential.
"""

from __future__ import annotations

import hmac
from typing import Any

import zmq
from zmq.utils import z85

MAX_FRAME_BYTES = 64 * 2**20
_HEARTBEAT_INTERVAL_MS = 5_000
# A peer is lost after this much silence. Long, because a lost agent ends its ranks.
NODE_PATIENCE_S = 300


def client_public_key(secret: str) -> bytes:
    """The one key that the hub lets in. CURVE by itself would accept any client."""
    return _key_pair(secret, b"client")[0]


def secure_server(socket: zmq.Socket[Any], secret: str) -> None:
    socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"server")
    socket.curve_server = True
    socket.router_mandatory = True  # or sends to a peer that has gone are dropped silently
    _configure(socket, NODE_PATIENCE_S)


def connect(socket: zmq.Socket[Any], address: tuple[str, int], secret: str, patience: int) -> Any:
    """Connect to a hub. Returns a socket that becomes readable once the link is lost."""
    socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"client")
    socket.curve_serverkey = _key_pair(secret, b"server")[0]
    socket.reconnect_ivl = -1  # a quiet reconnection would hide that messages were lost
    _configure(socket, patience)
    monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
    socket.connect("tcp://{}:{}".format(*address))
    return monitor


def is_readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)


def _configure(socket: zmq.Socket[Any], patience: int) -> None:
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.hwm = 0  # senders ask for credit instead, so that no control message waits or is lost
    socket.heartbeat_ivl = _HEARTBEAT_INTERVAL_MS
    socket.heartbeat_timeout = patience * 1000
    socket.linger = 1000


def _key_pair(secret: str, role: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hmac.digest(secret.encode(), role, "sha256"))
    return zmq.curve_public(private), private
