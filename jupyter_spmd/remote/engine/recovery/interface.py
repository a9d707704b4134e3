"""Recovery's interface, as a rank without torch.distributed fulfils it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ....protocol.ranks import Ranks
from ...messages.recovery import Arm, HealPlan, Inspection, ProbeResult, RankCounters


class NoRecovery:
    warning = ""  # for the first cell

    @property
    def broken(self) -> str:
        """Why the groups were closed for good, if they were."""
        return ""

    def begin_task(self, task: int) -> None:
        pass

    def begin_cell(self) -> None:
        if self.warning:
            print(self.warning)
            self.warning = ""

    def wait_for_gpu(self) -> None:
        """A task ends when its GPU work has. Raises that work's error, or `Released`."""

    def end_task(self, has_waited: bool) -> RankCounters:
        return RankCounters()

    def was_released(self, error: BaseException) -> bool:
        """Whether the error only says that a wait for other ranks was ended."""
        return False

    def note_failure(self, error: BaseException) -> None:
        pass

    def only_among(self, ranks: Ranks) -> AbstractContextManager[Any]:
        """Refuses communication that needs any other rank."""
        return nullcontext()

    def look(self, seen: ProbeResult, busy: bool, in_detail: bool) -> ProbeResult:
        return seen if busy else replace(seen, progress=0)

    def arm(self, order: Arm) -> None:
        pass

    def free(self, latest_task: int) -> None:
        pass

    def heal(self, rank: int, plan: HealPlan, namespace: dict[str, Any]) -> Inspection:
        return Inspection(rank)
