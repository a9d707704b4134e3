"""Capturing what `with output:` prints, displays and clears, as a notebook's page would."""

from __future__ import annotations

import contextlib
import io
import sys
import weakref
from typing import Any

from ..hooks.after_import import after_import
from ..patches import Ipython

_MOST_OUTPUTS = 100
_MOST_CHARS = 100_000


class OutputWidgets(io.TextIOBase):
    """Owns the stack of widgets that are capturing. While there are any, it is both streams."""

    def __init__(self) -> None:
        self._capturing: list[tuple[Any, contextlib.ExitStack]] = []
        self._to_clear: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        def entering(_: object) -> Any:
            return lambda widget: self._enter(widget)

        def leaving(plain: Any) -> Any:
            return lambda widget, *error: self._leave() or plain(widget, *error)

        def patch(_: object) -> None:
            Ipython.OUTPUT_ENTER.wrap(entering)
            Ipython.OUTPUT_EXIT.wrap(leaving)

        after_import("ipywidgets", patch)

    def _enter(self, widget: Any) -> None:
        self._capturing.append((widget, undo := contextlib.ExitStack()))
        undo.enter_context(contextlib.redirect_stdout(self))
        undo.enter_context(contextlib.redirect_stderr(self))

    def _leave(self) -> bool:
        self._capturing.pop()[1].close()
        return False

    @property
    def is_capturing(self) -> bool:
        return bool(self._capturing)

    def write(self, text: str) -> int:
        if self._capturing:
            self.add({"output_type": "stream", "name": "stdout", "text": text})
        else:  # a logger has kept this stream
            print(text, end="", file=sys.__stdout__)
        return len(text)

    def add(self, output: dict[str, Any]) -> None:
        widget = self._capturing[-1][0]
        kept = [] if widget in self._to_clear else list(widget.outputs)
        self._to_clear.discard(widget)
        if kept and "text" in output and "text" in kept[-1]:
            output |= {"text": (kept.pop()["text"] + output["text"])[-_MOST_CHARS:]}
        widget.outputs = (*kept, output)[-_MOST_OUTPUTS:]

    def clear(self, wait: bool) -> None:
        self._to_clear.add(widget := self._capturing[-1][0])
        if not wait:
            widget.outputs = ()
