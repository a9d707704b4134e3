"""Recovery rests on torch's private calls. Where one fails, that must not cost the variables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..runtime.interrupts import InterruptGate
from .interface import NoRecovery

_WATCHING = ("begin_task", "end_task", "note_failure", "only_among", "look", "arm", "free")


def start_recovery(gate: InterruptGate, gpu: int | None) -> NoRecovery:
    fallback, warned = NoRecovery(), set[str]()

    def warn(error: Exception) -> str:
        import torch

        return (
            f"Warning: with torch {torch.__version__}, stuck ranks may not be freed ({error!r}). "
            "If a cell hangs, use %spmd_restart."
        )

    def guarded(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:  # noqa: BLE001 - reported once; the rank carries on
            if name not in warned:
                warned.add(name)
                print(warn(error))
            return getattr(fallback, name)(*arguments)

    try:
        from .rank import RankRecovery

        recovery = RankRecovery(gate, gpu)
    except (AttributeError, ImportError) as error:
        fallback.warning = warn(error)
        return fallback
    for name in _WATCHING:
        setattr(recovery, name, functools.partial(guarded, name, getattr(recovery, name)))
    return recovery
