"""Recovery rests on torch's private calls. Where one fails, that must not cost the variables."""

from __future__ import annotations

from ..runtime.interrupts import InterruptGate
from .interface import NoRecovery, warning


def start_recovery(gate: InterruptGate, gpu: int | None) -> NoRecovery:
    try:
        from .rank import RankRecovery

        return RankRecovery(gate, gpu)
    except (AttributeError, ImportError) as error:
        return NoRecovery(warning(error))
