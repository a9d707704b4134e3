"""What the benchmark asks of a contender."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ..kernel import Failure, Kernel, Output

ALL_REDUCE = """
import os, torch, torch.distributed as dist
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()
total = torch.tensor([rank + 1.0])
dist.all_reduce(total)
"""
_WRITE_VALUE = """
import json, pathlib
written = pathlib.Path({folder!r}, f"value-{{rank}}").write_text(json.dumps({expression}))
"""


class Contender(ABC):
    """Making one starts its kernel, and nothing else."""

    name: ClassVar[str]
    package: ClassVar[str]
    cannot: ClassVar[Mapping[str, str]] = {}  # the reason, by the name of the work
    late_lines: ClassVar[bool] = False  # whether output may come after its cell has ended

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.kernel = Kernel()

    @abstractmethod
    def start(self) -> None:
        """Loads the extension, and starts ranks that have torchrun's variables."""

    @abstractmethod
    def restart(self) -> None:
        """Replaces the ranks by new processes."""

    @abstractmethod
    def cell(self, code: str) -> str:
        """The cell that runs `code` on every rank."""

    def run(self, code: str) -> Output:
        return self.kernel.run(self.cell(code))

    def tidy(self) -> None:  # noqa: B027
        """Drops, outside the timing, any history that would slow the next sample."""

    def release(self) -> None:  # noqa: B027
        """Gives back what killing its processes would not."""

    def run_script(self, name: str) -> None:
        """Runs a torchrun script in new processes."""
        raise NotImplementedError

    def push(self, everywhere: bool) -> None:
        """Copies the notebook's `sent` to `tensor`, on the last rank or on all."""
        raise NotImplementedError

    def pull(self) -> None:
        """Copies the last rank's `tensor` to the notebook's `received`."""
        raise NotImplementedError

    def printed(self, output: Output) -> str:
        """All that the user can still read of what the ranks printed in the last cell."""
        return output.printed

    def values(self, expression: str) -> list[Any]:
        """By rank. They go through files, so that a check does not rest on what it checks."""
        self.run(_WRITE_VALUE.format(folder=str(self.kernel.folder), expression=expression))
        files = [self.kernel.folder / f"value-{rank}" for rank in range(self.ranks)]
        values = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return values

    def all_reduce(self) -> None:
        self.run(ALL_REDUCE)

    def check_all_reduce(self) -> None:
        expect("all_reduce", self.values("total.item()"), [sum(range(self.ranks + 1))] * self.ranks)


def expect(what: str, got: object, expected: object) -> None:
    if got != expected:
        raise Failure(f"{what} gave {got}, not {expected}")
