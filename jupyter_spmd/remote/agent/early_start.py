"""Starting the fork server before the agent's own imports, since all else waits for torch's."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from typing import NamedTuple

from ..common import processes
from ..common.allocation_folder import Folder
from ..common.environment import NodeEnvironment


class ForkServerProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket
    handover: socket.socket


def environment_of(folder: Folder, node: int) -> NodeEnvironment:
    return NodeEnvironment(
        folder.record, node, dict(os.environ), folder.secrets.env, sys.executable
    )


def start_fork_server(env: dict[str, str], role: str = "fork-server") -> ForkServerProcess:
    (channel, its_channel), (handover, its_handover) = socket.socketpair(), socket.socketpair()
    with its_channel, its_handover:
        fds = (its_channel.fileno(), its_handover.fileno())
        process = subprocess.Popen(
            processes.command(role, *fds),
            stdin=subprocess.DEVNULL,
            env=env,
            pass_fds=fds,
            start_new_session=True,
        )
    return ForkServerProcess(process, channel, handover)
