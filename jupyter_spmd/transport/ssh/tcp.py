"""The TCP connection to an SSH server."""

from __future__ import annotations

import socket
import time

from ..base import TransportError
from ..timed_call import call_within
from .config import Destination

_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}


def unreachable(host: Destination, cause: object) -> TransportError:
    cause = getattr(cause, "strerror", None) or str(cause) or "the connection was closed"
    through = f" through {host.jump.alias}" if host.jump else ""
    return TransportError(
        f"Cannot reach {host.alias} at {host.hostname}:{host.port}{through}: {cause.rstrip('.')}. "
        f"Check the name and your network or VPN; `{host.ssh_command}` has to work."
    )


def dial(host: Destination) -> socket.socket:
    try:  # looking the name up has no timeout of its own
        return call_within(host.timeout, lambda: _connect(host), socket.socket.close)
    except (OSError, UnicodeError) as error:
        raise unreachable(host, error) from error


def _connect(host: Destination) -> socket.socket:
    deadline = time.monotonic() + host.timeout
    wanted = _FAMILIES.get(host.setting("addressfamily"), socket.AF_UNSPEC)
    addresses = socket.getaddrinfo(host.hostname, host.port, wanted, socket.SOCK_STREAM)
    failure = OSError("it has no address")
    for tried, (family, kind, _, _, address) in enumerate(addresses):
        connection = None
        try:
            connection = socket.socket(family, kind)
            # A login node that is down leaves time for the others of the same name.
            share = (deadline - time.monotonic()) / min(len(addresses) - tried, 3)
            connection.settimeout(max(share, 0.1))
            if source := host.setting("bindaddress"):
                connection.bind((source, 0))
            connection.connect(address)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
        except OSError as error:
            failure = error
            if connection:
                connection.close()
    raise failure


def check_reachable(destination: Destination) -> None:
    """Raises unless the first host on the way greets us. Any further would take a login."""
    first = destination.hops[0]
    if first.setting("proxycommand"):
        return  # running it might itself log in somewhere
    with dial(first) as connection:
        try:
            connection.settimeout(first.timeout)
            if not connection.recv(256):
                raise unreachable(first, "")
        except OSError as error:
            raise unreachable(first, error) from error
