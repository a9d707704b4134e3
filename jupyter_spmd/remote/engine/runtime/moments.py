"""The moments between a loop's steps, and what the hub wants done at one of them.

The hub first asks every rank how many steps it has taken. From then on none passes a moment
without its order, which names the step after the highest count. So all ranks come to the same one.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from ...common.stacks import current_frames
from ...messages.loops import STEP_PATIENCE_S, AtStep, StepAction
from .interrupts import InterruptGate
from .loop_watch import LoopWatch, frames_in_loops

MARK = "spmd_step"  # the built-in with which a loop marks its own steps
_ORDER_PATIENCE_S = 10.0
_PAUSES = (StepAction.PAUSE, StepAction.PAUSE_BEFORE)


class Moments:
    """Owns the running cell's count of steps, and the hub's latest order.

    The side thread calls `hold` and `obey`. All else is for the main thread, whose steps count.
    """

    def __init__(
        self,
        gate: InterruptGate,
        pause: Callable[[FrameType, int], None],
        keep: Callable[[int], None],
    ) -> None:
        """`keep` takes a snapshot, if any are wanted. It is told the cell's count of steps."""
        self._gate, self._pause, self._keep = gate, pause, keep
        self.keep_every = 0
        self.number = 0  # by which the user knows the latest step
        self.pace = 0.0  # how long that took
        self._watch = LoopWatch(self._arrive, _is_optimizer)
        self._ordered = threading.Event()
        self._main = threading.get_ident()
        self._steps_of: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # in all cells
        self.reset()

    def reset(self) -> None:
        self._watch.end()
        self._order: AtStep | None = None
        self._ordered.set()
        self._count, self._stepped_at = 0, -math.inf
        self._keep_at, self._ended_at = math.inf, time.monotonic()
        self._is_marked = self._is_paused = False
        self._later: list[tuple[int, Callable[[], None]]] = []

    def hold(self) -> tuple[int, bool]:
        """Returns the count, and whether the next moment can be expected soon."""
        self._ordered.clear()
        is_recent = time.monotonic() - self._stepped_at < STEP_PATIENCE_S
        with current_frames() as frames:
            return self._count, is_recent and bool(frames_in_loops(frames[self._main]))

    def obey(self, order: AtStep) -> None:
        if order.action is not StepAction.KEEP:
            self._order = None if order.action is StepAction.GO_ON else order
        elif order.step:
            self._keep_at = min(self._keep_at, order.step)
        self._ordered.set()

    def number_from(self, step: int, optimizers: Iterable[object]) -> None:
        """These have been given the state of that step."""
        self.number = step
        self._steps_of.update(dict.fromkeys(optimizers, step))

    def latest_step(self) -> tuple[int, float] | None:
        """For any thread: the count, and when that step ended. None during a pause."""
        return None if self._is_paused else (self._count, self._ended_at)

    def call_after(self, steps: int, action: Callable[[], None]) -> None:
        """At the moment after that many more steps of this cell."""
        self._later.append((self._count + steps, action))

    def end_cell(self) -> None:
        """For one that has not failed."""
        if self._count:
            self._keep(self._count + 1)

    @property
    def wants_pause(self) -> bool:
        return bool((order := self._order) and order.action in _PAUSES)

    def before_step(self) -> None:
        """A first step waits too, or an interrupt that is then sent at once could part ranks."""
        if self._counts:
            self._stepped_at = time.monotonic()
            if not self._count:
                self._wait_for_order()
            order = self._order if self._gate.is_open else None
            if order and order.action is StepAction.PAUSE_BEFORE and self._count >= order.step:
                self._pause_in(next(iter(frames_in_loops(sys._getframe(1))), sys._getframe(1)))

    def after_step(self, optimizer: object) -> None:
        """With None, the step was skipped."""
        if self._is_marked or not self._counts:
            return
        if optimizer is not None:
            self.number = self._steps_of[optimizer] = self._steps_of.get(optimizer, 0) + 1
        if self._count_step(is_numbered=optimizer is not None):
            self._watch.begin(sys._getframe(1))

    def mark(self) -> None:
        """Mark the moment between two steps, in a loop that has no optimizer or a better place."""
        if not self._counts:
            return
        if not self._is_marked:
            self._is_marked, self.number = True, 0
            self._watch.end()
        self.number += 1
        if self._count_step():
            self._arrive(sys._getframe(1))

    @property
    def _counts(self) -> bool:
        return threading.get_ident() == self._main and not self._is_paused

    def _count_step(self, is_numbered: bool = True) -> bool:
        """Returns whether anybody is asking."""
        self._count, self._stepped_at = self._count + 1, time.monotonic()
        self.pace, self._ended_at = self._stepped_at - self._ended_at, self._stepped_at
        if is_numbered and (every := self.keep_every) and self.number % every == 0:
            self._keep_at = self._count
        is_booked = self._keep_at < math.inf or any(at <= self._count for at, _ in self._later)
        return not self._ordered.is_set() or self._order is not None or is_booked

    def _wait_for_order(self) -> None:
        if not self._ordered.wait(_ORDER_PATIENCE_S):
            self._ordered.set()

    def _arrive(self, frame: FrameType) -> None:
        while due := [each for each in self._later if each[0] <= self._count]:
            self._later.remove(due[0])
            with self._gate.held():
                due[0][1]()
        self._wait_for_order()
        if self._count >= self._keep_at and self._gate.is_open:
            self._keep_at = math.inf
            self._keep(self._count)
        if not (order := self._order) or self._count < order.step or not self._gate.is_open:
            return
        # A step that no optimizer began, as one that a scaler skips, is paused at its end.
        is_missed = order.action is StepAction.PAUSE_BEFORE and self._count > order.step
        if order.action is StepAction.PAUSE or is_missed:
            self._pause_in(frame)
        if (order := self._order) and order.action is StepAction.STOP and self._count >= order.step:
            self._order = None
            self._keep(self._count)
            self._gate.fire()

    def _pause_in(self, frame: FrameType) -> None:
        self._is_paused = True
        try:
            self._pause(frame, self.number)
        finally:
            self._stepped_at = self._ended_at = time.monotonic()
            self._is_paused = False


def _is_optimizer(value: Any) -> bool:
    """A loop over several of them is part of one step."""
    optim = sys.modules.get("torch.optim")
    return bool(optim and issubclass(type(value), optim.Optimizer))
