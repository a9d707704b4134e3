"""The Python half of the widget. widget.js draws it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import anywidget
import traitlets


class RanksWidget(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("widget.js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("widget.css").read_text(encoding="utf-8")
    # Apart, since each is sent whole when it changes.
    world = traitlets.Dict().tag(sync=True)
    snapshot = traitlets.Dict().tag(sync=True)
    usage = traitlets.Dict().tag(sync=True)
    images = traitlets.Dict().tag(sync=True)

    def __init__(self, **state: Any) -> None:
        super().__init__(**state)
        self.wanted: tuple[int, ...] = ()  # the rank that the user has expanded
        self.on_msg(RanksWidget._note_wanted)

    def _note_wanted(self, content: dict[str, Any], buffers: object) -> None:
        """While a cell runs, this is called on another thread, or not at all."""
        self.wanted = (content["rank"],) if isinstance(content.get("rank"), int) else ()
