"""The ways into a rank's debugger: a breakpoint, a request from outside, and a failure."""

from __future__ import annotations

import _thread
import functools
import inspect
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from ....protocol.events import Event
from ....protocol.ranks import Ranks
from ...common.stacks import is_users
from ..patches import Ipython, Python, Torch
from ..runtime.interrupts import InterruptGate, signal_main_thread
from ..runtime.prompts import Prompts
from ..runtime.tracebacks import users_frames
from ..shell.ipython import RankShell, is_interrupt
from . import frames
from .rank_pdb import Context, RankPdb

_HALT_SIGNAL = signal.SIGIO  # unlike SIGINT and SIGUSR1, no training library handles it
_RETRY_S = 0.02


class Stops:
    """Owns a debugger for each thread that has stopped. The side thread calls only `halt`."""

    def __init__(
        self,
        shell: RankShell,
        gate: InterruptGate,
        prompts: Prompts,
        publish: Callable[[Event], None],
        only_among: Callable[[Ranks], AbstractContextManager[Any]],
    ) -> None:
        self._shell, self._gate, self._prompts = shell, gate, prompts
        self._new_context = functools.partial(Context, gate, prompts, publish, only_among)
        self._shared = self._new_context()
        self._debuggers: dict[threading.Thread, RankPdb] = {}
        self._abandoning = False
        self._excused: tuple[int, Context] | None = None  # so that it is said once
        self._passes: Counter[tuple[str, int]] = Counter()

    def install(self) -> None:
        signal.signal(_HALT_SIGNAL, self._on_signal)
        # breakpoint() looks this up each time, and so still honours PYTHONBREAKPOINT=0.
        Python.SET_TRACE.replace(self._set_trace)
        Ipython.SET_TRACE.replace(self._set_trace)
        Python.POST_MORTEM.replace(self._post_mortem_here)
        self._shell.debugger_cls = lambda *_, **__: self._debugger()  # for ipdb
        self._shell.InteractiveTB.debugger_cls = self._shell.debugger_cls  # for %run -d
        self.adopt_torch()

    def adopt_torch(self) -> None:
        if "torch.distributed" in sys.modules:
            Torch.BREAKPOINT.wrap(self._wrap_torchs)

    def end_task(self) -> None:
        self._shared.ended = True
        self._shared, self._passes = self._new_context(), Counter()
        self._shell.InteractiveTB.pdb = None
        while self._debuggers:
            self._debuggers.popitem()[1].detach()

    def post_mortem(self, error: BaseException) -> None:
        # Where in torch a wait was ended matters less than which of the user's lines waited.
        in_own_code = is_interrupt(error) or self._shell.was_released(error)
        self._debugger().post_mortem(error.with_traceback(users_frames(error)), in_own_code)

    def _debugger(self) -> RankPdb:
        thread = threading.current_thread()
        if thread not in self._debuggers:
            self._debuggers[thread] = RankPdb(self._shared)
        return self._debuggers[thread]

    def _set_trace(self, frame: FrameType | None = None, header: str | None = None) -> None:
        if self._can_prompt():
            self._debugger().stop(frames.callers(frame or sys._getframe(1)), True, header or "")

    def _post_mortem_here(self, t: Any = None) -> None:
        if not (subject := t or sys.exc_info()[1]):
            raise ValueError("post_mortem() needs a traceback, or an exception being handled")
        if self._can_prompt():
            self._debugger().reset()
            self._debugger().interaction(None, subject)

    def _can_prompt(self) -> bool:
        if (obstacle := self._prompts.obstacle) and self._excused != (os.getpid(), self._shared):
            self._excused = (os.getpid(), self._shared)
            print(f"breakpoint() was skipped: {obstacle}.", flush=True)
        return not (obstacle or self._shared.muted)

    def _wrap_torchs(self, original: Callable[..., None]) -> Callable[..., None]:
        """torch's would read /dev/stdin, and change every group's timeout for good."""
        keep_timeouts = dict.fromkeys({"timeout_s"} & inspect.signature(original).parameters.keys())

        @functools.wraps(original)
        def breakpoint(rank: int = 0, skip: int = 0, timeout_s: Any = None) -> None:
            import torch.distributed as dist

            if rank not in range(dist.get_world_size()):
                raise ValueError(f"There is no rank {rank!r} in a world of {dist.get_world_size()}")
            caller = sys._getframe(1)
            self._passes[place := (caller.f_code.co_filename, caller.f_lineno)] += 1
            if self._passes[place] > skip:
                if rank == dist.get_rank():
                    self._set_trace(caller)
                original(-1, **keep_timeouts)  # for its barrier

        return breakpoint

    def halt(self, abandon: bool) -> None:
        """From the side thread. With `abandon`, a pdb command that is running is ended."""
        self._shared.halt_wanted, self._abandoning = True, abandon
        self._signal()

    def _signal(self, delay: float = 0.0) -> None:
        time.sleep(delay)
        if signal.getsignal(_HALT_SIGNAL) == self._on_signal:
            signal_main_thread(_HALT_SIGNAL)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if not (self._shared.halt_wanted and frame):
            return
        debugger = self._debuggers.get(threading.main_thread())
        is_free = self._gate.is_open and not self._prompts.asking
        if debugger and debugger.is_open:
            self._shared.halt_wanted = False
            if is_free and debugger.evaluating and self._abandoning:
                raise KeyboardInterrupt
            return
        stack = frames.callers(frame)
        if not _reaches_a_cell(stack):
            stack = frames.awaiting(self._shell.coroutine)
        if any(each.f_code is RankPdb.trace_dispatch.__code__ for each in stack):
            self._debugger().set_step()  # which is all that is safe in the middle of its work
        elif is_free and _reaches_a_cell(stack):
            self._debugger().stop(stack, at_breakpoint=False)
            return
        _thread.start_new_thread(self._signal, (_RETRY_S,))  # threading's would take locks


def _reaches_a_cell(stack: list[FrameType]) -> bool:
    return any(is_users(frame.f_code.co_filename) for frame in stack)
