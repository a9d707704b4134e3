"""A cell's output in the notebook: a widget while it runs, static output once it has ended."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from IPython.display import DisplayHandle, display

from ..client.frontend import Setting, View, next_refresh
from ..output.transcript import Transcript
from ..protocol.ranks import format_ranks
from .snapshots import images_in, latest_rows, snapshot_of, usage_of
from .static import Bundle, static_outputs

if TYPE_CHECKING:
    from .widget import RanksWidget

_APPEAR_AFTER_S = 0.3  # so that a quick cell pays nothing for a widget
_MOVE_AFTER_S = 1.5  # so that it stays put while the user steps
_BYTES_PER_S = 400_000  # Jupyter may be at the far end of a slow link
_NOTHING: Bundle = ({"text/plain": ""}, {})


class NotebookView(View):
    def __init__(self, setting: Setting, live: bool = True) -> None:
        """Unless `live`, it shows nothing before the end."""
        self._setting, self._live = setting, live
        self._began = time.monotonic()
        self._due = self._began + _APPEAR_AFTER_S
        self._shown: tuple[object, ...] = ()
        self._widget: tuple[RanksWidget, DisplayHandle] | None = None
        self._above_a_prompt = False
        self._running: frozenset[int] | None = None
        self._ended: list[tuple[str, float]] = []  # ranks, and how long they took

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        if (now := time.monotonic()) < self._due and not urgent:
            return
        if not self._live:
            transcript.rows(last=1)  # which settles them, so that many ranks' log stays long
            self._due = next_refresh(now)
            return
        usage, wanted = self._setting.usage(), self._widget[0].wanted if self._widget else ()
        if self._shown == (shown := (transcript.revision, hint, usage, wanted)):
            return
        self._shown = shown
        if self._above_a_prompt and not (urgent or transcript.prompts or transcript.stops):
            self._replace_widget(_NOTHING)  # so that the log goes on where the user is looking
        rows = latest_rows(transcript, self._setting.apart)
        snapshot = snapshot_of(transcript, rows, hint, wanted) | self._times(transcript)
        state = {"snapshot": snapshot, "usage": usage_of(usage), "images": images_in(rows)}
        sent = self._update(state) if self._widget else self._open(transcript, state)
        self._due = max(next_refresh(now), now + sent / _BYTES_PER_S)

    def _times(self, transcript: Transcript) -> dict[str, Any]:
        elapsed, busy = time.monotonic() - self._began, transcript.busy
        before = frozenset(transcript.states) if self._running is None else self._running
        if before - busy:
            self._ended.append((format_ranks(before - busy), round(elapsed, 1)))
        self._running = busy
        return {"elapsed": elapsed, "ended": self._ended.copy()}

    def _open(self, transcript: Transcript, state: dict[str, Any]) -> int:
        from .widget import RanksWidget  # ipywidgets is slow to import

        world = {"nodes": list(self._setting.node_names), "perNode": self._setting.ranks_per_node}
        widget = RanksWidget(world=world, **state)
        data, _ = widget._repr_mimebundle_() or ({}, {})
        data["text/plain"] = (
            "Running on the ranks. The output shows here when the cell ends. "
            f"If it does not, `%spmd_output cell={transcript.cell}` has it."
        )
        self._widget = (widget, display(data, raw=True, display_id=True))
        return len(repr(state))

    def _update(self, state: dict[str, Any]) -> int:
        """Returns about how many bytes that took."""
        assert self._widget is not None
        widget = self._widget[0]
        changed = {name: value for name, value in state.items() if getattr(widget, name) != value}
        with widget.hold_sync():
            for name, value in changed.items():
                setattr(widget, name, value)
        return len(repr(changed))

    def note_prompt(self) -> None:
        self._above_a_prompt = True
        self._due = time.monotonic() + _MOVE_AFTER_S

    def finish(self, transcript: Transcript) -> None:
        outputs = static_outputs(transcript, self._setting.apart if transcript.logs else None)
        if self._widget:
            in_place = outputs and not self._above_a_prompt
            self._replace_widget(outputs.pop(0) if in_place else _NOTHING)
        for data, metadata in outputs:
            display(data, raw=True, metadata=metadata)

    def _replace_widget(self, output: Bundle) -> None:
        assert self._widget is not None
        widget, handle = self._widget
        self._widget, self._above_a_prompt = None, False
        handle.update(output[0], raw=True, metadata=output[1])
        widget.layout.close()
        widget.close()
