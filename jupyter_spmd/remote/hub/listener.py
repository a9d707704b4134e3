"""Letting only clients that hold the allocation's secret reach the hub."""

from __future__ import annotations

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from ...protocol import curve, records
from ...protocol.codec import to_json
from ..common import network
from ..common.allocation_folder import Folder
from ..common.file_limit import allow_open_files

_FILES_PER_NODE = 8  # at the start, each agent tries all of our addresses at once
_OTHER_FILES = 256
_BACKLOG = 4096  # as the whole job connects in the same moment


class _OneKey:
    def __init__(self, secret: str) -> None:
        self._key = curve.client_public_key(secret)

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._key


def start_authenticator(context: zmq.asyncio.Context, secret: str) -> AsyncioAuthenticator:
    authenticator = AsyncioAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback("*", _OneKey(secret))
    return authenticator


def listen(context: zmq.asyncio.Context, folder: Folder) -> zmq.Socket[bytes]:
    """The hub's socket, whose address is then in the folder."""
    record = folder.record
    allow_open_files(_FILES_PER_NODE * record.nodes + _OTHER_FILES)
    socket: zmq.Socket[bytes] = context.socket(zmq.ROUTER, socket_class=zmq.Socket)  # type: ignore[arg-type,assignment]
    curve.secure_server(socket, folder.secrets.key)
    socket.backlog = _BACKLOG
    socket.bind(f"tcp://{network.LOOPBACK if record.is_on_one_machine else '*'}:*")
    port = int(socket.last_endpoint.rpartition(b":")[2])  # type: ignore[union-attr,arg-type]
    hosts = [network.LOOPBACK] if record.is_on_one_machine else network.own_addresses()
    folder.write(records.HUB, to_json(records.HubAddress(tuple(hosts), port)))
    return socket
