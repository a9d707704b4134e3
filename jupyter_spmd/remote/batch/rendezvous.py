"""Agreeing on MASTER_ADDR and a free MASTER_PORT, through files in the run folder."""

from __future__ import annotations

import asyncio
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from ...protocol.errors import SpmdError
from ..common import network

_PATIENCE_S = 600.0  # another node may still be unpacking its container
_LONGEST_GAP_S = 1.0


def host(place: Path, names: list[str], wanted: str | None) -> tuple[str, int]:
    """The first task's part. `wanted` is the user's own address."""
    hosts = [wanted] if wanted else network.own_addresses() if names[1:] else [network.LOOPBACK]
    with socket.create_server(("", 0), backlog=len(names) * len(hosts)) as listener:
        port = listener.getsockname()[1]
        _write(place / "offer", [hosts, port])
        for node, name in enumerate(names[1:], 1):
            reached = _read(place / f"reached-{node}", name)
            if not (common := [each for each in hosts if each in reached]):
                raise SpmdError(
                    f"{name} cannot reach it at {', '.join(hosts)}. Pass env.MASTER_ADDR=..."
                )
            hosts = common
    # Bound but not listening, it keeps the port from all but a server that asks for it by number.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("", port))
    reserved.detach()
    _write(place / "master", [hosts[0], port])
    return hosts[0], port


def join(place: Path, names: list[str], node: int, is_leader: bool) -> tuple[str, int]:
    if is_leader:
        hosts, port = _read(place / "offer", names[0])
        _write(place / f"reached-{node}", asyncio.run(network.reachable(hosts, port)))
    address, port = _read(place / "master", "another node")
    return address, port


def _write(path: Path, value: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _read(path: Path, writer: str) -> Any:
    began = time.monotonic()
    # No event tells of another machine's file, and listing the folder makes NFS notice it.
    while path.name not in os.listdir(path.parent):
        if (waited := time.monotonic() - began) > _PATIENCE_S:
            raise SpmdError(f"{writer} did not start within {_PATIENCE_S / 60:.0f} minutes.")
        time.sleep(min(0.02 + waited / 20, _LONGEST_GAP_S))
    return json.loads(path.read_text())
