"""The two outputs of a running cell: the widget, and a static copy of its log that it hides.

The copy is what remains if the notebook is saved now and opened with no widget behind it.
"""

from __future__ import annotations

import uuid
from typing import Any

from IPython.display import DisplayHandle, display

from .saved_output import Bundle

NOTHING: Bundle = ({"text/plain": ""}, {})


class _Output:
    """Its metadata names it, so that our JupyterLab extension finds it again after a reload."""

    def __init__(self, cell: str, part: str) -> None:
        self._name = {"jupyter_spmd": {"cell": cell, "part": part}}
        self._handle: DisplayHandle | None = None

    @property
    def is_shown(self) -> bool:
        return self._handle is not None

    def show(self, bundle: Bundle) -> None:
        data, metadata = bundle[0], bundle[1] | self._name
        if self._handle:
            self._handle.update(data, raw=True, metadata=metadata)
        else:
            self._handle = display(data, raw=True, metadata=metadata, display_id=True)


class LiveOutputs:
    """Owns the widget and the display handles. The user's thread calls it."""

    def __init__(self, state: dict[str, Any], placeholder: str) -> None:
        from .widget import RanksWidget  # ipywidgets is slow to import

        name = uuid.uuid4().hex[:12]
        self._copy_class = f"spmd-copy-{name}"
        self._main, self._copy = _Output(name, "main"), _Output(name, "copy")
        self.widget = RanksWidget(copy_class=self._copy_class, **state)
        data, _ = self.widget._repr_mimebundle_() or ({}, {})
        self._main.show((data | {"text/plain": placeholder}, {}))

    def update(self, state: dict[str, Any]) -> int:
        """Returns about how many bytes that took."""
        changed = {name: new for name, new in state.items() if getattr(self.widget, name) != new}
        with self.widget.hold_sync():
            for name, value in changed.items():
                setattr(self.widget, name, value)
        return len(repr(changed)) if changed else 0

    def show_copy(self, bundle: Bundle) -> None:
        html = f'<div class="{self._copy_class}">{bundle[0]["text/html"]}</div>'
        self._copy.show((bundle[0] | {"text/html": html}, {}))

    def replace(self, bundle: Bundle) -> None:
        if self._copy.is_shown:
            self._copy.show(NOTHING)
        self._main.show(bundle)
        self.widget.layout.close()
        self.widget.close()
