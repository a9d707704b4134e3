"""Running a visit: a cell or a call on a rank that is busy with another cell, its host.

Between two steps it runs in the main thread, which the loop has lent. Otherwise it gets a thread.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from ....protocol.errors import SpmdError
from ....protocol.events import Event, Failure, Finished, PausedAtStep, RankState
from ....protocol.work import Call, Cell
from ...common.stacks import current_frames, is_users
from ...messages.agents import Task
from ..recovery.interface import NoRecovery
from ..runtime.interrupts import InterruptGate, Released, signal_main_thread
from ..runtime.loop_watch import frames_in_loops
from ..shell.edited_modules import EditedModules
from ..shell.ipython import RankShell
from . import body
from .streams import printing_to

LOOP_FRAME = "loop_frame"  # a built-in during a visit
_INTERRUPT_SIGNAL = signal.SIGWINCH  # SIGINT is the host's, which may have a handler of its own
_RELEASED = Finished(RankState.RELEASED, Failure("waited for ranks that had left"))


@dataclass
class _Visit:
    task: Task
    thread: threading.Thread = field(default_factory=threading.main_thread)
    outcomes: queue.SimpleQueue[Finished] = field(default_factory=queue.SimpleQueue)
    is_running: bool = False
    is_interrupted: bool = False

    def trace(self, frame: FrameType, *_: object) -> Any:
        """Ends a thread at the user's next line.

        While Python 3.11 holds an exception for a thread, all tracing hangs, so none is sent.
        """
        if not is_users(frame.f_code.co_filename):
            return None
        if self.is_interrupted:
            raise KeyboardInterrupt
        return self.trace


class Visits:
    """Owns the rank's one visit. The side thread starts and interrupts it, and ends a pause."""

    def __init__(
        self,
        shell: RankShell,
        edited: EditedModules,
        gate: InterruptGate,
        publish: Callable[[Event], None],
        call: Callable[[Task], str],
        recovery: Callable[[], NoRecovery],
    ) -> None:
        self._shell, self._gate, self._publish = shell, gate, publish
        self._call, self._recovery, self._edited = call, recovery, edited
        self._rank = int(os.environ["RANK"])
        self._waiting: queue.SimpleQueue[_Visit | None] | None = None  # during a pause
        self._latest: _Visit | None = None
        self._own = threading.local()

    def install(self) -> None:
        signal.signal(_INTERRUPT_SIGNAL, self._on_signal)

    @property
    def task(self) -> int:
        """That of the visit which this thread is running, or 0."""
        return int(getattr(self._own, "task", 0))

    def pause(self, frame: FrameType, step: int, is_wanted: Callable[[], bool]) -> None:
        """On the main thread. Whatever is meant for the host waits until the end."""
        with self._gate.held():
            self._waiting = waiting = queue.SimpleQueue[_Visit | None]()
            try:
                if is_wanted():  # or the order to go on has come just before the queue was there
                    self._publish(PausedAtStep(step))
                    while visit := waiting.get():
                        self._finish(visit, self._run(visit, frame))
            finally:
                self._waiting = None
        if self._recovery().is_unblocked:  # the next step would fail halfway
            raise Released

    def end_pause(self) -> None:
        if waiting := self._waiting:
            waiting.put(None)

    def start(self, task: Task) -> None:
        self._latest = visit = _Visit(task)
        if (waiting := self._waiting) and not task.run.at_once:
            waiting.put(visit)
            return
        # One that hangs in C cannot be stopped, so another thread is there to give it up.
        visit.thread = _thread(lambda: visit.outcomes.put(self._run(visit, _hosts_frame())))
        visit.thread.start()
        _thread(lambda: self._finish(visit, visit.outcomes.get())).start()

    def interrupt(self, task: int | None) -> None:
        if not (visit := self._latest) or visit.task.task != task:
            return
        visit.is_interrupted = True
        if visit.thread is threading.main_thread():
            signal_main_thread(_INTERRUPT_SIGNAL)
            return
        visit.outcomes.put(Finished(RankState.INTERRUPTED))

    def _on_signal(self, *_: object) -> None:
        visit = self._latest
        if visit and visit.is_running and visit.is_interrupted and self.task:
            visit.is_interrupted = False
            raise KeyboardInterrupt

    def _finish(self, visit: _Visit, finished: Finished) -> None:
        self._publish(replace(finished, task=visit.task.task))

    def _run(self, visit: _Visit, frame: FrameType | None) -> Finished:
        self._own.task = visit.task.task
        vars(builtins)[LOOP_FRAME] = frame
        try:
            with printing_to(self._publish):
                return Finished(RankState.DONE, result=self._perform(visit))
        except KeyboardInterrupt:
            return _RELEASED if self._recovery().is_unblocked else Finished(RankState.INTERRUPTED)
        except SpmdError as error:
            return Finished(RankState.FAILED, Failure(str(error), code=error.code))
        except BaseException as error:  # noqa: BLE001 - reported; it must not reach the loop
            if self._recovery().was_released(error):
                return _RELEASED
            return Finished(RankState.FAILED, body.failure(error))
        finally:
            self._own.task = 0
            vars(builtins).pop(LOOP_FRAME, None)

    def _perform(self, visit: _Visit) -> str:
        run, recovery = visit.task.run, self._recovery()
        is_between_steps = visit.thread is threading.main_thread()
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, visit, "is_running", False)
            visit.is_running = True
            if visit.is_interrupted:
                raise KeyboardInterrupt
            stack.enter_context(recovery.visiting(run.ranks if is_between_steps else None))
            if isinstance(run.work, Call):
                return self._call(visit.task)
            assert isinstance(run.work, Cell)
            if is_between_steps:
                stack.enter_context(body.showing_new_figures())
            else:
                sys.settrace(visit.trace)
            if is_between_steps and self._rank == min(run.ranks):
                self._edited.before_visit(run.work.code)
            body.execute(self._shell, run.work.code, run.cell or visit.task.task)
        return ""


def _thread(target: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=target, name="spmd-visit", daemon=True)


def _hosts_frame() -> FrameType | None:
    """The innermost of the user's frames that is in a loop."""
    with current_frames() as frames:
        in_loops = frames_in_loops(frames[threading.main_thread().ident or 0])
    return next((frame for frame in in_loops if is_users(frame.f_code.co_filename)), None)
