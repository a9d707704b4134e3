"""A cell's output in the notebook: a widget while it runs, static output once it has ended."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import DisplayHandle, display

from ..client.frontend import View, next_refresh
from ..output.transcript import Transcript
from ..output.wording import without_colour
from ..protocol.ranks import format_ranks
from .excerpts import clip, rank_texts
from .static import Bundle, static_outputs

_APPEAR_AFTER_S = 0.3  # so that a quick cell pays nothing for a widget
_MOVE_AFTER_S = 1.5  # so that it stays put while the user steps
_NOTHING: Bundle = ({"text/plain": ""}, {})
_LIVE_ROWS = 300
_LIVE_LOG_CHARS = 30_000
_LIVE_RANK_CHARS = 60_000
_LIVE_TRACEBACKS = 3
_LIVE_TRACEBACK_CHARS = 8_000


class RanksWidget(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("widget.js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("widget.css").read_text(encoding="utf-8")
    snapshot = traitlets.Dict().tag(sync=True)


class NotebookView(View):
    def __init__(self, ranks_per_node: int, node_names: list[str]) -> None:
        self._ranks_per_node, self._node_names = ranks_per_node, node_names
        self._began = time.monotonic()
        self._due = self._began + _APPEAR_AFTER_S
        self._shown: tuple[int, str] | None = None
        self._live: tuple[RanksWidget, DisplayHandle] | None = None
        self._above_a_prompt = False

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        now = time.monotonic()
        if (now < self._due and not urgent) or self._shown == (transcript.revision, hint):
            return
        self._shown = (transcript.revision, hint)
        if self._above_a_prompt and not (urgent or transcript.prompts or transcript.stops):
            self._replace_widget(_NOTHING)  # so that the log goes on where the user is looking
        snapshot = self._snapshot(transcript, hint)
        if self._live:
            self._live[0].snapshot = snapshot
        else:
            widget = RanksWidget(snapshot=snapshot)
            data, _ = widget._repr_mimebundle_() or ({}, {})
            data["text/plain"] = "Running on the ranks. The output shows here when the cell ends."
            self._live = (widget, display(data, raw=True, display_id=True))
        self._due = next_refresh(now)

    def note_prompt(self) -> None:
        self._above_a_prompt = True
        self._due = time.monotonic() + _MOVE_AFTER_S

    def finish(self, transcript: Transcript) -> None:
        outputs = static_outputs(transcript)
        if self._live:
            in_place = outputs and not self._above_a_prompt
            self._replace_widget(outputs.pop(0) if in_place else _NOTHING)
        for data, metadata in outputs:
            display(data, raw=True, metadata=metadata)

    def _replace_widget(self, output: Bundle) -> None:
        assert self._live is not None
        widget, handle = self._live
        self._live, self._above_a_prompt = None, False
        handle.update(output[0], raw=True, metadata=output[1])
        widget.layout.close()
        widget.close()

    def _snapshot(self, transcript: Transcript, hint: str) -> dict[str, Any]:
        log, room = [], _LIVE_LOG_CHARS
        for row in reversed(transcript.rows(last=_LIVE_ROWS)):
            if (room := room - len(row.text) - len(row.label)) < 0:
                break
            log.append((format_ranks(row.ranks), without_colour(row.text)))
        nodes: dict[str, list[tuple[int, str]]] = {}
        for rank, state in transcript.states.items():
            name = self._node_names[rank // self._ranks_per_node]
            nodes.setdefault(name, []).append((rank, state.value))
        return {
            "elapsed": time.monotonic() - self._began,
            "summary": transcript.summary(),
            "nodes": list(nodes.items()),
            "log": log[::-1],
            "tracebacks": [
                (format_ranks(row.ranks), clip(without_colour(row.text), _LIVE_TRACEBACK_CHARS))
                for row in (transcript.tracebacks() + transcript.waits())[:_LIVE_TRACEBACKS]
            ],
            "texts": [
                (sorted(ranks), text) for ranks, text in rank_texts(transcript, _LIVE_RANK_CHARS)
            ],
            "notes": [*transcript.notices, *filter(None, [hint])],
        }
