"""Finding an address of the first node that every node can reach."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import socket
import struct
import sys
from collections.abc import Sequence

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_PROBE_TIMEOUT_S = 10
_STRAGGLER_TIMEOUT_S = 1


def own_addresses() -> list[str]:
    """This node's name, if that is of use to others, then each of its IPv4 addresses."""
    name = socket.gethostname()
    addresses = [address for address in _interfaces() if not address.startswith("127.")]
    return [name, *addresses] if _resolve(name) in addresses else addresses or [LOOPBACK]


async def reachable(hosts: Sequence[str], port: int) -> list[str]:
    """Those of `hosts` that accept a connection, in the order given."""

    async def accepts(host: str) -> bool:
        try:
            _, writer = await asyncio.open_connection(host, port, family=socket.AF_INET)
        except (OSError, UnicodeError):
            return False
        writer.close()
        return True

    probes = [asyncio.ensure_future(accepts(host)) for host in hosts]
    # The first is the one that we want, so it gets more time than the alternatives.
    await asyncio.wait(probes[:1], timeout=_PROBE_TIMEOUT_S)
    await asyncio.wait(probes, timeout=_STRAGGLER_TIMEOUT_S)
    return [
        h for h, probe in zip(hosts, probes, strict=True) if not probe.cancel() and probe.result()
    ]


def gloo_interface(master_addr: str) -> str | None:
    """The interface for gloo, or None where its own choice, by this node's name, is good."""
    if master_addr == LOOPBACK:
        return "lo" if sys.platform == "linux" else "lo0"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master_addr, 9))  # sends nothing; only asks the routing table
        route = probe.getsockname()[0]
    return None if _resolve(socket.gethostname()) == route else _interfaces().get(route)


def _resolve(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except OSError:
        return None


def _interfaces() -> dict[str, str]:
    """The name of the interface that has each address."""
    names = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                names[socket.inet_ntoa(reply[20:24])] = name
    return names
