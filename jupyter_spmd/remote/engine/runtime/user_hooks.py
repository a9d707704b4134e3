"""Keeping what the user's signal handlers and tracers raise out of the engine's own code."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, FunctionType, MethodType
from typing import Any

from ..patches import Python
from .interrupts import InterruptGate


def shield_from_handlers(gate: InterruptGate) -> None:
    """A handler may run at any line, as when an alarm outlives its cell. It still runs there."""
    pid = os.getpid()

    @dataclass
    class Shielded:
        handler: Callable[..., object]

        def __call__(self, number: int, frame: FrameType | None) -> None:
            try:
                self.handler(number, frame)
            except BaseException as error:
                if gate.is_open or os.getpid() != pid:
                    raise
                gate.divert(error, f"the handler of {signal.Signals(number).name}")

    def bare(handler: object) -> object:
        return handler.handler if isinstance(handler, Shielded) else handler

    def shielded(handler: Any) -> object:
        return Shielded(handler) if callable(handler) else handler

    Python.SIGNAL.wrap(lambda plain: lambda number, new: bare(plain(number, shielded(new))))
    Python.GETSIGNAL.wrap(lambda plain: lambda number: bare(plain(number)))


class Tracers:
    """Holds the main thread's trace and profile functions between cells. Only that calls it."""

    def __init__(self) -> None:
        self._paused: dict[Callable[[Any], None], object] = {}

    def pause(self) -> None:
        """Those written in C raise nothing, and cannot always be put back."""
        for put, hook in ((sys.settrace, sys.gettrace()), (sys.setprofile, sys.getprofile())):
            if isinstance(hook, FunctionType | MethodType):
                put(None)
                self._paused[put] = hook

    def resume(self) -> None:
        while self._paused:
            put, hook = self._paused.popitem()
            put(hook)
