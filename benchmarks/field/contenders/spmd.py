"""jupyter_spmd, with its defaults: `%%spmd` cells with their widget, and a journal on disk."""

from __future__ import annotations

from typing import Any

from ..kernel import Output
from .base import Contender

_CURRENT = "__import__('jupyter_spmd').current()"


class Spmd(Contender):
    name = "jupyter_spmd"
    package = "jupyter_spmd"

    def __init__(self, ranks: int, place: str = "") -> None:
        super().__init__(ranks)
        self._place = place or f"host=local state_dir={self.kernel.folder}/state"

    def start(self) -> None:
        self.kernel.run(f"%load_ext jupyter_spmd\n%allocate procs={self.ranks} {self._place}")

    def restart(self) -> None:
        self.kernel.run("%spmd_restart")

    def cell(self, code: str) -> str:
        return f"%%spmd\n{code}"

    def release(self) -> None:
        self.kernel.run("%deallocate", patience=20)

    def run_script(self, name: str) -> None:
        self.kernel.run(f"%spmd_run {name}")

    def push(self, everywhere: bool) -> None:
        ranks = "all" if everywhere else self.ranks - 1
        self.kernel.run(f"tensor = sent\n%spmd_push tensor ranks={ranks}\ndel tensor")

    def pull(self) -> None:
        self.kernel.run(f"%spmd_pull tensor rank={self.ranks - 1}\nreceived = tensor\ndel tensor")

    def printed(self, output: Output) -> str:
        """The cell shows a flood's start and end. The whole of it is in the journal."""
        return self.kernel.run(f"print(*{_CURRENT}.output().values())").printed

    def values(self, expression: str) -> list[Any]:
        """Ranks on a cluster share no folder with the notebook."""
        self.run(f"value = {expression}")
        return self.kernel.evaluate(f"{_CURRENT}.pull('value')")
