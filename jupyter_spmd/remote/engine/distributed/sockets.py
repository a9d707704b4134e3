"""The connections that torch opens in C++, found by what appears among our file descriptors."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_TCP_INFO_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received


class Socket(NamedTuple):
    fd: int
    inode: int  # since descriptors are used again


def open_sockets() -> set[Socket]:
    return set(filter(None, map(_identify, map(int, os.listdir("/dev/fd")))))


def traffic(sockets: Iterable[Socket]) -> int:
    """The bytes that have crossed them. Only Linux tells."""
    total = 0
    if sys.platform == "linux":
        for each in _connected(sockets):
            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTE_COUNTS.size)
            total += sum(_TCP_INFO_BYTE_COUNTS.unpack(info.ljust(_TCP_INFO_BYTE_COUNTS.size)))
    return total


def cut(sockets: Iterable[Socket]) -> None:
    for each in _connected(sockets):
        with contextlib.suppress(OSError):  # its peer was quicker
            each.shutdown(socket.SHUT_RDWR)


def _identify(fd: int) -> Socket | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return Socket(fd, status.st_ino) if stat.S_ISSOCK(status.st_mode) else None


def _connected(sockets: Iterable[Socket]) -> Iterator[socket.socket]:
    for known in sockets:
        try:
            # A copy, which stays this socket even if torch closes its own meanwhile.
            copy = socket.socket(fileno=os.dup(known.fd)) if _identify(known.fd) == known else None
        except OSError:
            continue
        with copy or contextlib.nullcontext():
            if copy and copy.family != socket.AF_UNIX and _has_peer(copy):
                yield copy


def _has_peer(connection: socket.socket) -> bool:
    try:
        return bool(connection.getpeername()) and connection.type == socket.SOCK_STREAM
    except OSError:
        return False
