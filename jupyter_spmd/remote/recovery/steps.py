"""Counting optimizer steps, so that the hub can tell if the ranks have parted."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..interrupts import InterruptGate


class StepCounter:
    """It also makes an interrupt wait for a step's end, since half a step cannot be undone."""

    def __init__(self, gate: InterruptGate) -> None:
        self._gate = gate
        self.reset()

    def install(self) -> None:
        self._gate.is_bad_moment = lambda: self.begun > self.ended
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def reset(self) -> None:
        self.begun = self.ended = 0
        self._graph_nodes = torch._C._autograd._get_sequence_nr()

    @property
    def has_run_forward(self) -> bool:
        """With gradients on, since the latest step or the start of the cell."""
        return self._graph_nodes != torch._C._autograd._get_sequence_nr()

    def _before(self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not _counts():
            return None
        if callable(closure := options.get("closure")):
            return arguments, options | {"closure": self._beginning_after(closure)}
        if len(arguments) == 2 and inspect.isroutine(arguments[1]):
            return (arguments[0], self._beginning_after(arguments[1])), options
        self.begun += 1
        return None

    def _beginning_after(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning runs forward and backward in a closure, before any parameter changes."""
        calls = itertools.count()

        def counted(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            self.begun += next(calls) == 0
            return loss

        return counted

    def _after(self, *_: Any) -> None:
        if _counts():
            self.ended += 1
            self._graph_nodes = torch._C._autograd._get_sequence_nr()
            self._gate.resume()


def _counts() -> bool:
    """For a hook to call. A step inside another, as in ZeRO, is part of that one."""
    if torch.compiler.is_compiling():  # it would be compiled again for every value of the count
        return False
    step = sys._getframe(2)
    outer = step.f_back
    while outer and outer.f_code is not step.f_code:
        outer = outer.f_back
    return outer is None
