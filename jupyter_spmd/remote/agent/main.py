"""What a node's task runs: it starts the fork server, and only then becomes the agent.

Importing torch takes longest, so it waits for as few imports of ours as can be.
"""

from __future__ import annotations

import contextlib

from ..common import processes
from ..common.allocation_folder import Folder
from .early_start import environment_of, start_fork_server


def main(path: str, node: str) -> None:
    processes.adopt_orphans()
    folder, fork_server = Folder(path), None
    try:
        with contextlib.suppress(OSError):  # the agent tries again, and can say why
            fork_server = start_fork_server(environment_of(folder, int(node)).for_fork_server())
        from . import server

        server.run(folder, int(node), fork_server)
    finally:
        processes.end_descendants()
