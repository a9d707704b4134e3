"""The Python half of the widget. widget_js draws it."""

from __future__ import annotations

import re
from pathlib import Path

import anywidget
import traitlets

_PARTS = Path(__file__).with_name("widget_js")
_VENDOR = Path(__file__).with_name("vendor")
PLOTTER = (_VENDOR / "uPlot.iife.min.js").read_text(encoding="utf-8")


def _one_module() -> str:
    """anywidget takes one, and the widget has to work where no Node can bundle it."""
    names = ("dom", "wording", "keys", "pane", "grid", "log", "board", "charts", "own", "main")
    joined = "".join((_PARTS / f"{name}.js").read_text(encoding="utf-8") for name in names)
    return re.sub(r"^import .*\n", "", joined, flags=re.MULTILINE)


class RanksWidget(anywidget.AnyWidget):
    _esm = _one_module()
    _css = "\n".join(
        file.read_text(encoding="utf-8")
        for file in (_VENDOR / "uPlot.min.css", _PARTS / "widget.css")
    )
    # Apart, since each is sent whole when it changes.
    world = traitlets.Dict().tag(sync=True)
    snapshot = traitlets.Dict().tag(sync=True)
    usage = traitlets.Dict().tag(sync=True)
    images = traitlets.Dict().tag(sync=True)
    tails = traitlets.Dict().tag(sync=True)
    curves = traitlets.Dict().tag(sync=True)
    plotter = traitlets.Unicode().tag(sync=True)  # uPlot, once there are curves
    elapsed = traitlets.Float().tag(sync=True)  # which also shows that the kernel is there
    copy_class = traitlets.Unicode().tag(sync=True)
