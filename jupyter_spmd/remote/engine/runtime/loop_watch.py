"""Finding the moment between two steps in the loop that has just taken one.

The loop is the innermost that the step was called in, whether the user's or a framework's. Its
frame is traced until it jumps back to its top, which is after the scheduler and before the next
batch. A loop over whole numbers is left to take its next one, so that its counter has moved on.
"""

from __future__ import annotations

import dis
import functools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .tracebacks import MACHINERY

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NO_TRAINERS = ("<frozen ", "/asyncio/", "-packages/torch/", "-packages/deepspeed/")
_BINDING = ("STORE_", "UNPACK_", "EXTENDED_ARG")


class _Shape(NamedTuple):
    """What a function's bytecode says of its loops. All places are offsets."""

    loops: tuple[range, ...]
    lines: dict[int, int]
    targets: dict[int, tuple[tuple[str, ...], int]]  # by a `for`'s top: names, and the last store


@functools.lru_cache(1024)
def _shape_of(code: CodeType) -> _Shape:
    steps = list(dis.get_instructions(code))
    starts, line = dict(dis.findlinestarts(code)), 0
    lines = {step.offset: (line := starts.get(step.offset) or line) for step in steps}
    back = (s for s in steps if s.opcode in _JUMPS and "INTERRUPT" not in s.opname)
    loops = tuple(range(s.argval, s.offset + 1) for s in back if s.argval < s.offset)
    targets: dict[int, tuple[tuple[str, ...], int]] = {}
    for at, step in enumerate(steps):
        if step.opname == "FOR_ITER":
            end = next(n for n in range(at + 1, len(steps)) if not _binds(steps[n]))
            stores = [each for each in steps[at + 1 : end] if each.opname.startswith("STORE_")]
            names = tuple(name for store in stores for name in _stored_by(store))
            tops = (step.offset, steps[at - 1].offset)  # a long jump has a prefix
            targets |= dict.fromkeys(tops, (names, steps[end - 1].offset))
    return _Shape(loops, lines, targets)


def _binds(step: dis.Instruction) -> bool:
    return step.opname.startswith(_BINDING)


def _stored_by(store: dis.Instruction) -> tuple[str, ...]:
    """Python 3.13 joins two instructions into one."""
    names = store.argval if isinstance(store.argval, tuple) else (store.argval,)
    return names[:1] if "LOAD" in store.opname else names


def _end_of_loops(frame: FrameType) -> int | None:
    around = (loop.stop for loop in _shape_of(frame.f_code).loops if frame.f_lasti in loop)
    return max(around, default=None)


def frames_in_loops(innermost: FrameType) -> list[FrameType]:
    """From the inside out, as far as the cell or the script."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return [f for f in frames if _may_train(f.f_code) and _end_of_loops(f) is not None]


def _may_train(code: CodeType) -> bool:
    """The loops of torch and DeepSpeed are over hooks and parameters, within one step."""
    file = code.co_filename
    return not (file.startswith(MACHINERY) or any(folder in file for folder in _NO_TRAINERS))


class LoopWatch:
    """Traces the frames that are in loops, until one turns or all have ended. Main thread only.

    `arrive` is then called with that frame, and what it raises comes out of the loop.
    """

    def __init__(self, arrive: Callable[[FrameType], None], is_optimizer: Callable[[Any], bool]):
        self._arrive, self._is_optimizer = arrive, is_optimizer
        self._undo: list[tuple[FrameType, Any]] = []
        self._tracer: Any = None

    def begin(self, caller: FrameType) -> None:
        if self._undo:
            return
        if not (frames := frames_in_loops(caller)):
            self._arrive(caller)
            return
        self._undo, self._tracer = [(frame, frame.f_trace) for frame in frames], sys.gettrace()
        for frame in frames:
            frame.f_trace = self._follower(frame, is_outermost=frame is frames[-1])
            frame.f_trace_opcodes = True  # a loop on one line has no other events
        sys.settrace(_ignore)  # a frame is traced only while its thread is

    def end(self) -> None:
        if self._undo:
            sys.settrace(self._tracer)
        while self._undo:
            frame, tracer = self._undo.pop()
            frame.f_trace, frame.f_trace_opcodes = tracer, False

    def _follower(self, frame: FrameType, is_outermost: bool) -> Any:
        call = last = frame.f_lasti
        end, (_, lines, targets) = _end_of_loops(frame) or 0, _shape_of(frame.f_code)
        last_line = max(line for at, line in lines.items() if at < end)
        stored_at: int | None = None  # the counter, which the loop is now advancing

        def follow(frame: FrameType, event: str, _: object) -> None:
            nonlocal last, stored_at
            before, last = last, frame.f_lasti
            if event == "exception" or not self._undo:
                return
            # From Python 3.12, the handlers of a loop stand at the function's end.
            is_past = last >= end and lines.get(last, 0) > last_line
            is_over = is_outermost and (event == "return" or is_past)
            has_turned = stored_at is not None and stored_at < last <= call
            if last < before and last <= call:
                names, store = targets.get(last, ((), 0))
                values = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
                stored_at = store if list(map(type, values)) == [int] else None
                has_turned = stored_at is None and not any(map(self._is_optimizer, values))
            if has_turned or is_over:
                self.end()
                sys.call_tracing(self._arrive, (frame,))  # or compiled code would run uncompiled

        return follow


def _ignore(*_: object) -> None:
    return None
