"""The outputs of a running cell: the widget, a copy of its log, and one rank's rich displays.

The widget hides the copy, which is what remains if the notebook is saved now and opened with no
widget behind it. The displays are outputs of their own, so that Jupyter renders them as any other.
"""

from __future__ import annotations

import itertools
import uuid
from typing import Any

from IPython.display import DisplayHandle, display

from .saved_output import Bundle

NOTHING: Bundle = ({"text/plain": ""}, {})


class _Output:
    """Its metadata names it, so that our JupyterLab extension finds it again after a reload."""

    def __init__(self, name: dict[str, str], part: str) -> None:
        self._name = {"jupyter_spmd": name | {"part": part}}
        self._bundle = NOTHING
        self._handle: DisplayHandle | None = None

    def show(self, bundle: Bundle, again: bool = False) -> None:
        data, metadata = bundle[0], bundle[1] | self._name
        if bundle == self._bundle and not again:
            return
        self._bundle = bundle
        if self._handle:
            self._handle.update(data, raw=True, metadata=metadata)
        else:
            self._handle = display(data, raw=True, metadata=metadata, display_id=True)


class LiveOutputs:
    """Owns the widget and the display handles. The user's thread calls it."""

    def __init__(self, state: dict[str, Any], placeholder: str, cell_id: str) -> None:
        from .widget import PLOTTER, RanksWidget  # ipywidgets is slow to import

        self._plotter = PLOTTER
        self._name = {"cell": uuid.uuid4().hex[:12], "cellId": cell_id}
        self._copy_class = f"spmd-copy-{self._name['cell']}"
        self._main, self._copy = _Output(self._name, "main"), _Output(self._name, "copy")
        self._displays: list[_Output] = []
        self.widget = RanksWidget(copy_class=self._copy_class, **self._with_plotter(state))
        data, _ = self.widget._repr_mimebundle_() or ({}, {})
        self._main.show((data | {"text/plain": placeholder}, {}))

    def update(self, state: dict[str, Any]) -> int:
        """Returns about how many bytes that took."""
        state = self._with_plotter(state)
        changed = {name: new for name, new in state.items() if getattr(self.widget, name) != new}
        with self.widget.hold_sync():
            for name, value in changed.items():
                setattr(self.widget, name, value)
        return len(repr(changed)) if changed else 0

    def _with_plotter(self, state: dict[str, Any]) -> dict[str, Any]:
        has_curves = state.get("curves", {}).get("charts")
        return {"plotter": self._plotter} | state if has_curves else state

    def show_copy(self, bundle: Bundle, is_wanted: bool) -> None:
        """One that `is_wanted` by a page is sent even if it has not changed."""
        html = f'<div class="{self._copy_class}">{bundle[0]["text/html"]}</div>'
        self._copy.show((bundle[0] | {"text/html": html}, {}), is_wanted)

    def show_displays(self, bundles: list[Bundle]) -> None:
        for at in range(len(self._displays), len(bundles)):
            self._displays.append(_Output(self._name, f"display {at}"))
        for output, bundle in itertools.zip_longest(self._displays, bundles):
            output.show(bundle or NOTHING)

    def replace(self, bundle: Bundle) -> None:
        self.show_displays([])
        self._copy.show(NOTHING)
        self._main.show(bundle)
        self.widget.layout.close()
        self.widget.close()
