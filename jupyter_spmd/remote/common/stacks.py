"""Where a rank is, in the user's terms."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import NamedTuple

from ..paths import BUNDLE, OUR_CODE, SCRIPT_ENGINE, TORCH_WRAPPERS
from .processes import no_collections

DUMP_SIGNAL = signal.SIGURG  # nobody else uses it, and by default it does nothing

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CELL = re.compile(r"<ipython-input-([0-9]+)-")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line ([0-9]+) in (.*)')
_COLLECTIVES = os.path.join("torch", "distributed", "distributed_c10d.py")
_PLUMBING = ("wrapper", "inner", "_call_impl", "_wrapped_call_impl", "decorate_context")
_FRAMES_SHOWN = 12

_script_folder = ""  # where the script began, in a process that runs one


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        if cell := _CELL.match(self.file):
            return f"cell {cell[1]}, line {self.line}"
        file = self.file.rpartition("-packages/")[2].removeprefix(_script_folder)
        return f"{file}, line {self.line}"

    @property
    def source(self) -> str:
        """Of the user's frames only."""
        code = linecache.getline(self.file, self.line).strip() if is_users(self.file) else ""
        return code[:100] + ("…" if len(code) > 100 else "")

    @property
    def place_in_function(self) -> str:
        return self.place if self.function == "<module>" else f"{self.place}, in {self.function}"


class Stack:
    """From the cell inwards."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._frames = list(frames)
        in_script = any(frame.file == SCRIPT_ENGINE for frame in self._frames)  # as agents know it
        self._cells = [at for at, f in enumerate(self._frames) if is_users(f.file, in_script)]

    @classmethod
    def of_main_thread(cls) -> Stack:
        """As a script ends, the main thread asks this itself."""
        with current_frames() as frames:
            frame = frames.get(threading.main_thread().ident or 0) or sys._getframe(1)
            return cls(reversed(_frames(traceback.walk_stack(frame))))

    @classmethod
    def of_traceback(cls, frames: TracebackType | None) -> Stack:
        return cls(_frames(traceback.walk_tb(frames)))

    @classmethod
    def of_dump(cls, dump: str) -> Stack:
        """From faulthandler's text, in which the main thread comes last."""
        found = _DUMPED_FRAME.findall(dump.rpartition("most recent call first")[2])
        return cls(Frame(file, int(line), function) for file, line, function in reversed(found))

    @property
    def line(self) -> str:
        """The innermost line of a cell."""
        return self._frames[self._cells[-1]].place if self._cells else ""

    @property
    def source(self) -> str:
        return self._frames[self._cells[-1]].source if self._cells else ""

    @property
    def call(self) -> str:
        """The collective that it is in, or else what that line has called."""
        inner = self._frames[self._cells[-1] + 1 :] if self._cells else []
        inner = list(itertools.takewhile(lambda frame: not _is_ours(frame), inner))
        public = [f for f in inner if f.function not in _PLUMBING and f.function[0] not in "_<"]
        collectives = [frame for frame in public if frame.file.endswith(_COLLECTIVES)]
        return next((frame.function for frame in collectives or public), "")

    @property
    def in_collective(self) -> bool:
        files = (f.file for f in reversed(self._frames) if not f.file.startswith(TORCH_WRAPPERS))
        return next(files, "").endswith(_COLLECTIVES)

    @property
    def where(self) -> str:
        return describe_place(self.call, self.line)

    def lines(self) -> tuple[str, ...]:
        frames = [
            frame
            for frame in (self._frames[self._cells[0] :] if self._cells else [])
            if frame.function not in _PLUMBING and not frame.file.startswith(OUR_CODE)
        ]
        shown = list(map(_describe, frames))
        if len(shown) > _FRAMES_SHOWN:
            shown[_FRAMES_SHOWN // 2 : -_FRAMES_SHOWN // 2] = ["…"]
        return tuple(shown)


@contextmanager
def current_frames() -> Iterator[dict[int, FrameType]]:
    """Of the other threads, to be walked inside the block.

    Python 3.11 may collect as it makes a frame's object, and a finalizer then lets the other thread
    run. That deadlocks with a thread's start, or leaves `f_back` pointing at freed memory.
    """
    with no_collections():
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # a cycle through it would keep all their tensors alive
        yield frames


def is_cell(file: str) -> bool:
    return bool(_CELL.match(file))


def count_files_as_cells() -> None:
    global _script_folder
    _script_folder = os.path.join(os.getcwd(), "")


def is_users(file: str, in_script: bool = False) -> bool:
    """A cell, or else a script or a module of its own."""
    if not (in_script or _script_folder):
        return is_cell(file)
    if _script_folder and file == getattr(sys.modules.get("__main__"), "__file__", None):
        return True
    return not (is_library(file) or file.startswith(("<", BUNDLE)))


def is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith((_STANDARD_LIBRARY, OUR_CODE, "<frozen "))


def describe_frame(frame: FrameType, line: int) -> str:
    """`cell 7, line 2, in forward`."""
    return _frames([(frame, line)])[0].place_in_function


def describe_place(call: str, line: str) -> str:
    """`in all_reduce (cell 7, line 2)`."""
    return f"in {call} ({line})" if call else line and f"at {line}"


def _is_ours(frame: Frame) -> bool:
    """Such as a signal's handler, but not our wrappers of torch's calls, which have their names."""
    return frame.file.startswith(OUR_CODE) and not frame.file.startswith(TORCH_WRAPPERS)


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk]


def _describe(frame: Frame) -> str:
    return ": ".join(filter(None, (frame.place_in_function, frame.source)))
