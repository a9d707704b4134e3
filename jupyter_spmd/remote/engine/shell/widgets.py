"""ipywidgets on a rank, shown as text that follows their state.

A rank has no front end of its own, so `tqdm.notebook` and its kind would stop at their first state.
"""

from __future__ import annotations

import html
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from ....protocol.events import Display

VIEW = "application/vnd.jupyter.widget-view+json"
_DELAY_S = 0.1  # gathers the changes of a tight loop
_BAR_CELLS = 10
_TAG = re.compile(r"<[^<>]*>")


class TextWidgets:
    """Owns the text that each widget last showed. The user's threads and a timer's call it."""

    def __init__(self, publish: Callable[[Display], None]) -> None:
        self._publish = publish
        self._shown: dict[str, tuple[Any, str]] = {}  # each widget and its text, by model
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def show(self, model: str) -> bool:
        """False if it is not one of ipywidgets 8."""
        known = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})
        if (widget := known.get(model)) is None:
            return False
        with self._lock:
            self._watch(widget)
            self._shown[model] = (widget, text := _text_of(widget))
            self._publish(Display({"text/plain": text}, {}, model))
        return True

    def end_cell(self) -> None:
        with self._lock:
            self._update()
            self._shown.clear()

    def _watch(self, widget: Any) -> None:
        widget.observe(self._note_change)
        for child in getattr(widget, "children", ()):
            self._watch(child)

    def _note_change(self, change: object) -> None:
        if not self._timer and self._shown:
            self._timer = threading.Timer(_DELAY_S, self._update)
            self._timer.daemon = True
            self._timer.start()

    def _update(self) -> None:
        with self._lock:
            self._timer = None
            for model, (widget, before) in list(self._shown.items()):
                self._watch(widget)  # it may have new children
                self._shown[model] = (widget, text := _text_of(widget))
                if widget.comm is None:
                    del self._shown[model]
                if text != before:
                    self._publish(Display({"text/plain": text}, {}, model, update=True))


def _text_of(widget: Any) -> str:
    if widget.comm is None:  # closed
        return ""
    if hasattr(widget, "children"):
        between = " " if widget._view_name == "HBoxView" else "\n"
        return between.join(filter(None, map(_text_of, widget.children))).replace("% |", "%|")
    if widget._view_name == "ProgressView":
        share = (widget.value - widget.min) / ((widget.max - widget.min) or 1)
        bar = "█" * int(share * _BAR_CELLS)
        return f"{widget.description} |{bar:<{_BAR_CELLS}}|".lstrip()
    if widget._view_name in ("HTMLView", "LabelView"):
        text = html.unescape(_TAG.sub("", widget.value))
        return text.replace("\N{FIGURE SPACE}", " ").strip()
    return repr(widget)
