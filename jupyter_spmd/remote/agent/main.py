"""What a node's task runs: it starts the template, and only then becomes the agent.

Importing torch takes longest, so it waits for as few imports of ours as can be.
"""

from __future__ import annotations

import contextlib

from ..common import processes
from ..common.allocation_folder import Folder
from .early_start import environment_of, start_template


def main(path: str, node: str) -> None:
    processes.adopt_orphans()
    folder, template = Folder(path), None
    try:
        with contextlib.suppress(OSError):  # the agent tries again, and can say why
            template = start_template(environment_of(folder, int(node)).for_template())
        from . import server

        server.run(folder, int(node), template)
    finally:
        processes.end_descendants()
