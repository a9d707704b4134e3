"""Recovery's interface, as a rank without torch.distributed fulfils it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar, cast

from ....protocol.ranks import Ranks
from ...messages.recovery import Arm, HealPlan, Inspection, ProbeResult, RankCounters

Method = TypeVar("Method", bound=Callable[..., Any])


def warning(error: Exception) -> str:
    import torch

    return (
        f"Warning: with torch {torch.__version__}, stuck ranks may not be freed ({error!r}). "
        "If a cell hangs, use %spmd_restart."
    )


def guarded(method: Method) -> Method:
    """If torch makes an override fail, say so once, and do what `NoRecovery` does."""
    has_warned = False

    @functools.wraps(method)
    def guarding(recovery: NoRecovery, *arguments: Any) -> Any:
        nonlocal has_warned
        try:
            return method(recovery, *arguments)
        except Exception as error:  # noqa: BLE001 - reported once; the rank carries on
            if not has_warned:
                has_warned = True
                print(warning(error))
            return getattr(NoRecovery(), method.__name__)(*arguments)

    return cast(Method, guarding)


class NoRecovery:
    def __init__(self, warning: str = "") -> None:
        self.warning = warning  # for the first cell

    @property
    def broken(self) -> str:
        """Why the groups were closed for good, if they were."""
        return ""

    @property
    def is_unblocked(self) -> bool:
        """Whether its connections have been closed, and not healed since."""
        return False

    @property
    def optimizers(self) -> list[Any]:
        return []

    def operation_counts(self) -> tuple[dict[str, int], bool]:
        """What it has started, by keys that its peers share, and whether a GPU queues those."""
        return {}, False

    def begin_task(self, task: int) -> None:
        pass

    def begin_cell(self) -> None:
        if self.warning:
            print(self.warning)
            self.warning = ""

    def wait_for_gpu(self) -> None:
        """A task ends when its GPU work has. Raises that work's error, or `Released`."""

    def wait_for_stream(self) -> None:
        """The same for what this thread's next kernel would wait for, within a task."""

    def end_task(self, has_waited: bool) -> RankCounters:
        return RankCounters()

    def was_released(self, error: BaseException) -> bool:
        """Whether the error only says that a wait for other ranks was ended."""
        return False

    def note_failure(self, error: BaseException) -> None:
        pass

    def forget_failure(self) -> None:
        """Free the models that only the failed code had, before it makes them again."""

    def only_among(self, ranks: Ranks) -> AbstractContextManager[Any]:
        """Refuses communication that needs any other rank."""
        return nullcontext()

    def visiting(self, ranks: Ranks | None) -> AbstractContextManager[Any]:
        """For a visit that `ranks` run between two steps, or with None for one run alone."""
        return nullcontext()

    def probe(self, seen: ProbeResult, busy: bool, in_detail: bool) -> ProbeResult:
        return seen if busy else replace(seen, progress=0)

    def arm(self, order: Arm) -> None:
        pass

    def unblock(self, latest_task: int, scope: Ranks | None = None) -> None:
        pass

    def drop_groups(self, even_if_whole: bool) -> None:
        """So that all ranks, new ones too, can make them from the start."""

    def heal(self, rank: int, plan: HealPlan, namespace: dict[str, Any]) -> Inspection:
        return Inspection(rank)
