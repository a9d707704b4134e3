"""jupyter-distributed: its proxy kernel, launched as its server extension launches it.

The extension restarts the notebook's kernel as that proxy, so a start includes the proxy's own.
Here the old processes are killed, which is quicker than the server's orderly shutdown.
"""

from __future__ import annotations

from ..kernel import Output
from .base import Contender


class JupyterDistributed(Contender):
    name = package = "jupyter-distributed"
    cannot = {  # noqa: RUF012
        "script": "It has no way to run a script in new processes, short of a restart.",
        "transfer": "Every cell runs on the ranks, so there is no notebook to hold a tensor.",
    }

    def start(self) -> None:
        self.kernel.stop()
        size = str(self.ranks)
        self.kernel.launch("jupyter_distributed.kernel", JUPYTER_DISTRIBUTED_WORLD_SIZE=size)

    def restart(self) -> None:
        self.start()

    def cell(self, code: str) -> str:
        return code

    def printed(self, output: Output) -> str:
        return output.display.get("text/plain", "")
