"""Optimizer steps: keeping each one whole, and counting them to tell if the ranks have parted."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..distributed.gaps import Gaps
from ..distributed.gpu_waits import Gpu
from ..distributed.op_counters import GroupTrackers
from ..distributed.wrapping import around
from ..patches import Torch
from ..runtime.interrupts import InterruptGate
from ..runtime.moments import Moments
from .instances import made_by

GUARD_VARIABLE = "JUPYTER_SPMD_STEP_GUARD"
_SETTINGS = dict.fromkeys(("", "1", "on", "true", "yes"), True) | dict.fromkeys(
    ("0", "off", "false", "no"), False
)
_OPTIMIZERS = inspect.getfile(torch.optim.Optimizer)


class Steps:
    """Half a step cannot be undone, so an interrupt waits for its end.

    Nor can a step on gradients whose reduction is later aborted. So the step guard lets no step
    be queued on the GPU until the collectives before it have finished.
    """

    def __init__(
        self, gate: InterruptGate, trackers: GroupTrackers, gpu: Gpu, gaps: Gaps, moments: Moments
    ) -> None:
        self._moments = moments
        self._gate, self._trackers, self._gpu, self._gaps = gate, trackers, gpu, gaps
        self._cleared: object = ()  # the counts of operations when the guard last waited
        self.reset()

    def install(self) -> None:
        register_optimizer_step_pre_hook(_never_compiled(self._before))
        register_optimizer_step_post_hook(_never_compiled(self._after))
        after_update = _never_compiled(self._after_scalers_update)

        def update(original: Any, *arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            after_update()

        Torch.SCALER_UPDATE.wrap(around(update))

    def reset(self) -> None:
        self.begun = self.ended = self._ended_at_update = 0
        self.ended_at_ns = self._guarded_at_ns = 0
        # Too high after a step has raised. It only spares most steps the slow look at the stack.
        self._open_calls = 0
        gradients = (each for made in made_by(Torch.NEW_OPTIMIZER) for each in _gradients(made))
        self._old = {id(each): (weakref.ref(each), each._version) for each in gradients}
        self._graph_nodes = torch._C._autograd._get_sequence_nr()

    @property
    def is_stepping(self) -> bool:
        return self.begun > self.ended

    @property
    def has_run_forward(self) -> bool:
        """With gradients on, since the latest step or the start of the cell."""
        return self._graph_nodes != torch._C._autograd._get_sequence_nr()

    def has_new_gradients(self, optimizer: Any) -> bool:
        """Whether a backward pass of this cell has left any."""
        known = ((each, self._old.get(id(each))) for each in _gradients(optimizer))
        return any(not old or old[0]() is not new or old[1] != new._version for new, old in known)

    def depends_on(self, queued_at: Iterable[int]) -> bool:
        """Whether the latest step may have used an operation that was queued at such a time."""
        until = time.time_ns() if self.is_stepping else self.ended_at_ns
        return any(self._guarded_at_ns <= moment <= until for moment in queued_at)

    def _before(self, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._open_calls += 1
        if self._open_calls > 1 and _is_nested():
            return None
        if callable(closure := options.get("closure")):
            return arguments, options | {"closure": self._beginning_after(optimizer, closure)}
        if len(arguments) == 2 and inspect.isroutine(arguments[1]):
            return (arguments[0], self._beginning_after(optimizer, arguments[1])), options
        self._begin(optimizer)
        return None

    def _beginning_after(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning runs forward and backward in a closure, before any parameter changes."""
        calls, begin = itertools.count(), _never_compiled(self._begin)

        def counted(*arguments: Any, **options: Any) -> Any:
            loss = closure(*arguments, **options)
            if next(calls) == 0:
                begin(optimizer)
            return loss

        return counted

    def _begin(self, optimizer: Any) -> None:
        self._moments.before_step()
        counts = self._trackers.queued_counts()
        if counts and self._is_guarded():
            if counts != self._cleared:
                self._guard(optimizer)
            self._cleared, self._guarded_at_ns = counts, time.time_ns()
        self.begun += 1

    def _guard(self, optimizer: Any) -> None:
        try:
            self._gpu.wait_for_stream()
        except BaseException:
            # A GradScaler lends these to a fused optimizer, and would multiply by them next time.
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)
            raise

    def _is_guarded(self) -> bool:
        setting = os.environ.get(GUARD_VARIABLE, "")
        if (is_on := _SETTINGS.get(setting.strip().lower())) is None:
            self._gaps.say(f"{GUARD_VARIABLE}={setting!r} was ignored. Set it to on or off.")
        return is_on is not False

    def _after(self, optimizer: Any, *_: Any) -> None:
        self._open_calls = max(0, self._open_calls - 1)
        if not (self._open_calls and _is_nested()):
            self.ended += 1
            self.ended_at_ns = time.time_ns()
            self._graph_nodes = torch._C._autograd._get_sequence_nr()
            self._gate.resume()
            self._moments.after_step(optimizer)

    def _after_scalers_update(self) -> None:
        if self._ended_at_update == self.ended:
            self._moments.after_step(None)
        self._ended_at_update = self.ended


def _gradients(optimizer: Any) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [p.grad for group in groups for p in group["params"] if p.grad is not None]


def _never_compiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled step leaves its graph for this, as it does anyway to switch gradients off."""
    uncompiled: Callable[..., Any] = _disable_dynamo(functools.partial(hook))
    return uncompiled


def _is_nested() -> bool:
    """For a hook to call. A step inside another, as in ZeRO, is part of that one."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return sum(code.co_name == "wrapper" and code.co_filename == _OPTIMIZERS for code in codes) > 1
