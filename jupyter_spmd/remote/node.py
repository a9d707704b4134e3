"""What a node's task runs: it starts the template, and only then becomes the agent.

Importing torch takes longest, so it waits for as few imports of ours as can be.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from . import processes
from .environment import NodeEnvironment
from .folder import Folder


class EarlyTemplate(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: socket.socket
    handover: socket.socket


def main(path: str, node: str) -> None:
    processes.adopt_orphans()
    folder, template = Folder(path), None
    try:
        with contextlib.suppress(OSError):  # the agent tries again, and can say why
            template = _start_template(environment_of(folder, int(node)).for_template())
        from . import agent

        agent.run(folder, int(node), template)
    finally:
        processes.end_descendants()


def environment_of(folder: Folder, node: int) -> NodeEnvironment:
    return NodeEnvironment(
        folder.record, node, dict(os.environ), folder.secrets.env, sys.executable
    )


def _start_template(env: dict[str, str]) -> EarlyTemplate:
    (channel, its_channel), (handover, its_handover) = socket.socketpair(), socket.socketpair()
    with its_channel, its_handover:
        fds = (its_channel.fileno(), its_handover.fileno())
        process = subprocess.Popen(
            processes.command("template", *fds),
            stdin=subprocess.DEVNULL,
            env=env,
            pass_fds=fds,
            start_new_session=True,
        )
    return EarlyTemplate(process, channel, handover)
