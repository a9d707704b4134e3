"""The Python half of the widget. widget_js draws it."""

from __future__ import annotations

import re
from pathlib import Path

import anywidget
import traitlets

_PARTS = Path(__file__).with_name("widget_js")


def _one_module() -> str:
    """anywidget takes one, and the widget has to work where no Node can bundle it."""
    names = ("dom", "wording", "keys", "pane", "grid", "log", "main")
    joined = "".join((_PARTS / f"{name}.js").read_text(encoding="utf-8") for name in names)
    return re.sub(r"^import .*\n", "", joined, flags=re.MULTILINE)


class RanksWidget(anywidget.AnyWidget):
    _esm = _one_module()
    _css = (_PARTS / "widget.css").read_text(encoding="utf-8")
    # Apart, since each is sent whole when it changes.
    world = traitlets.Dict().tag(sync=True)
    snapshot = traitlets.Dict().tag(sync=True)
    usage = traitlets.Dict().tag(sync=True)
    images = traitlets.Dict().tag(sync=True)
    tails = traitlets.Dict().tag(sync=True)
    copy_class = traitlets.Unicode().tag(sync=True)
