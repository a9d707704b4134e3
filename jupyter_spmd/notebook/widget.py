"""The Python half of the widget. widget.js draws it."""

from __future__ import annotations

from pathlib import Path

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
    tails = traitlets.Dict().tag(sync=True)
    copy_class = traitlets.Unicode().tag(sync=True)
