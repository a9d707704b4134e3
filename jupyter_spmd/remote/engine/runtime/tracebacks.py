"""The user's part of an exception."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType

import IPython

from ...common.stacks import is_library
from ...paths import OUR_CODE

MACHINERY = (OUR_CODE, os.path.dirname(IPython.__file__))
_BEFORE_THE_USERS = (*MACHINERY, os.path.dirname(importlib.__file__), "<frozen importlib")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONGEST_CHAIN = 20  # a chain can be a circle


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def being_handled(
    error: BaseException, is_release: Callable[[BaseException], bool]
) -> Exception | None:
    """An error from the user's code that a rank had in hand as it began to wait for its peers."""
    for each in chain_of(error):
        if isinstance(each, Exception) and not is_release(each):
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(each.__traceback__))
            if not all(map(is_library, files)):
                return each
    return None


def users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_BEFORE_THE_USERS):
        frames = frames.tb_next
    return frames


def drop_our_frames(error: BaseException) -> None:
    """An interrupt is raised by our handler, but the user should see where their code was."""
    link = error.__traceback__
    while link and link.tb_next:
        if link.tb_next.tb_frame.f_code.co_filename.startswith(OUR_CODE):
            link.tb_next = link.tb_next.tb_next
        else:
            link = link.tb_next


def without_torchs_frames(frames: TracebackType) -> TracebackType:
    """A copy. Those only pass a call on, but for the last, which has raised."""
    links = []
    while frames.tb_next:
        links.append(frames)
        frames = frames.tb_next
    for link in reversed(links):
        if "-packages/torch/" not in link.tb_frame.f_code.co_filename:
            frames = TracebackType(frames, link.tb_frame, link.tb_lasti, link.tb_lineno)
    return frames


def clear_frames(error: BaseException) -> None:
    """An error and its frames refer to each other, so their variables would await a collection."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_code.co_flags & _RESUMABLE:  # which may live on, and would be closed
            with contextlib.suppress(RuntimeError):  # it is one of ours, and still running
                frame.clear()
                len(frame.f_locals)  # before Python 3.13 this is a copy, which a look renews
    error.__traceback__ = None
