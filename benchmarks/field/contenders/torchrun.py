"""torchrun, started from a kernel, with `--standalone`.

It has no cells. So that its ranks can take turns with the others', its script runs whatever code
the kernel sends it, and between two pieces it is blocked in a read.
"""

from __future__ import annotations

from .base import Contender

_SERVE = """
from multiprocessing.connection import Client

kernel, names = Client("ranks.socket"), {}
while True:
    exec(kernel.recv(), names)
    kernel.send("done")
"""
_DEFINE = """
import subprocess
from multiprocessing.connection import Listener

listener = Listener("ranks.socket", backlog=64)
def run(code):
    for rank in ranks:
        rank.send(code)
    for rank in ranks:
        rank.recv()
"""
_LAUNCH = """
launcher = subprocess.Popen({command!r}.split())
ranks = [listener.accept() for _ in range({ranks})]
"""


class Torchrun(Contender):
    name = "torchrun"
    package = "torch"
    cannot = dict.fromkeys(("cell", "idle", "flood", "transfer"), "It has no cells.")

    def start(self) -> None:
        (self.kernel.folder / "serve.py").write_text(_SERVE)
        self.kernel.run(_DEFINE + self._launch())

    def restart(self) -> None:
        self.kernel.run("launcher.terminate()" + self._launch())

    def cell(self, code: str) -> str:
        return f"run({code!r})"

    def run_script(self, name: str) -> None:
        self.kernel.run(f"subprocess.run({self._command(name)!r}.split(), check=True);")

    def _launch(self) -> str:
        return _LAUNCH.format(command=self._command("serve.py"), ranks=self.ranks)

    def _command(self, script: str) -> str:
        return f"torchrun --standalone --nproc-per-node={self.ranks} {script}"
