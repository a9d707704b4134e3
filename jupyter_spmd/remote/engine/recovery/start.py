"""Recovery rests on torch's private calls. Where one fails, that must not cost the variables."""

from __future__ import annotations

from ..runtime.interrupts import InterruptGate
from ..runtime.moments import Moments
from .interface import NoRecovery, warning


def start_recovery(gate: InterruptGate, gpu: int | None, moments: Moments) -> NoRecovery:
    try:
        from .rank import RankRecovery

        return RankRecovery(gate, gpu, moments)
    except (AttributeError, ImportError) as error:
        return NoRecovery(warning(error))
