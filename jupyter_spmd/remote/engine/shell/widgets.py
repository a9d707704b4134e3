"""ipywidgets on a rank, shown as displays that follow their state, also in later cells.

A rank has no front end of its own, so `tqdm.notebook` and its kind would stop at their first state.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ....protocol.events import WIDGET_ID, Display
from .widget_rendering import render

VIEW = "application/vnd.jupyter.widget-view+json"
_DELAY_S = 0.1  # gathers the changes of a tight loop
_MOST_FOLLOWED = 200


class _Followed:
    def __init__(self, widget: Any, name: str, on_change: Callable[[_Followed], None]) -> None:
        self.widget, self.name, self._on_change = widget, name, on_change
        self.data = self.look()

    def look(self) -> dict[str, str]:
        self._watch(self.widget)  # it may have new children
        return render(self.widget)

    def _watch(self, widget: Any) -> None:
        for each in filter(None, (widget, getattr(widget, "layout", None))):
            each.observe(self._note_change)
        for child in getattr(widget, "children", ()):
            self._watch(child)

    def _note_change(self, _: object) -> None:
        self._on_change(self)


class Widgets:
    """Owns what each widget last showed. The user's threads and a timer's call it."""

    def __init__(self, publish: Callable[[Display], None]) -> None:
        self._publish = publish
        self._followed: dict[str, _Followed] = {}  # by model
        self._changed: dict[_Followed, None] = {}
        self._numbers = itertools.count()
        self._timer: threading.Timer | None = None
        self._is_in_cell = False
        self._lock = threading.RLock()

    def show(self, model: str) -> bool:
        """False if it is not one of ipywidgets 8."""
        if (widget := find(model)) is None:
            return False
        with self._lock:
            self._update()
            if not (known := self._followed.get(model)):
                # The name is the same on all ranks, so equal widgets travel once.
                name = f"{WIDGET_ID}{os.environ.get('MASTER_PORT')}-{next(self._numbers)}"
                known = self._followed[model] = _Followed(widget, name, self._note_change)
            if len(self._followed) > _MOST_FOLLOWED:
                del self._followed[next(iter(self._followed))]
            self._publish(Display(known.data, {}, known.name))
        return True

    def begin_cell(self) -> None:
        self._is_in_cell = True
        self._update()

    def end_cell(self) -> None:
        """What changes between cells waits for the next, since no notebook would be told."""
        self._is_in_cell = False
        self._update()

    def _note_change(self, followed: _Followed) -> None:
        self._changed[followed] = None
        if self._is_in_cell and not self._timer:
            self._timer = threading.Timer(_DELAY_S, self._update)
            self._timer.daemon = True
            self._timer.start()

    def _update(self) -> None:
        with self._lock:
            self._timer = None
            for followed in list(self._changed):
                del self._changed[followed]
                if followed.data != (data := followed.look()):
                    followed.data = data
                    self._publish(Display(data, {}, followed.name, update=True))


def find(model: str) -> Any:
    return getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {}).get(model)
