"""A cell's output in the notebook: a widget while it runs, static output once it has ended."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ...client.ui.frontend import Setting, View, next_refresh
from ...output.rows import Row
from ...output.transcript import Transcript
from ...protocol.ranks import Ranks, format_ranks, read_ranks
from . import updatable, widget_state
from .live_outputs import NOTHING, LiveOutputs
from .rank_tails import Tails
from .saved_output import bundle_of, output_so_far, static_outputs

_APPEAR_AFTER_S = 0.3  # so that a quick cell pays nothing for a widget
_MOVE_AFTER_S = 1.5  # so that it stays put while the user steps
_COPY_EVERY_S = 5.0
_CURVES_EVERY_S = 1.0
_BEAT_EVERY_S = 3.0
_BYTES_PER_S = 400_000  # Jupyter may be at the far end of a slow link


@dataclass
class Wishes:
    """What pages have asked of the running cell's view. Any thread may set them."""

    ranks: tuple[int, ...] = ()  # the one that the user has opened, which snapshots should hold
    copy: bool = False  # a page that was reloaded has no widget

    def expand(self, rank: object) -> None:
        self.ranks = (rank,) if isinstance(rank, int) else ()


wishes = Wishes()


class NotebookView(View):
    """Owns one cell's outputs, and knows what they last showed. The user's thread calls it."""

    def __init__(self, setting: Setting, live: bool = True, cell_id: str = "") -> None:
        """Unless `live`, it shows nothing before the end. `cell_id` is the notebook's."""
        self._setting, self._is_live, self._cell_id = setting, live, cell_id
        self._began = time.monotonic()
        self._due, self._copy_due = self._began + _APPEAR_AFTER_S, self._began + _COPY_EVERY_S
        self._curves_due = self._beat_due = 0.0
        self._live: LiveOutputs | None = None
        self._shown: tuple[object, ...] = ()
        self._rows: list[Row] = []
        self._rich: list[Row] = []  # updating displays of the rank in view, other than pictures
        self._odd: list[Row] = []  # kept after they have scrolled away
        self._copied = self._charted = 0  # revisions
        self._covered: Ranks = frozenset()  # those whose text is in the snapshot
        self._tails = Tails()
        self._above_a_prompt = False
        self._running: Ranks | None = None
        self._ended: list[tuple[str, float]] = []  # ranks, and how long they took
        wishes.ranks, wishes.copy = (), False

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        if (now := time.monotonic()) < self._due and not urgent:
            return
        sent = 0
        updatable.pass_on_updates(transcript)
        if self._is_live:
            sent = self._draw(transcript, hint, urgent, now)
        elif self._copied != transcript.revision:
            self._copied = transcript.revision
            transcript.rows(last=1)  # which settles them, so that many ranks' log stays long
        if sent or not self._is_live:
            self._due = max(next_refresh(now), now + sent / _BYTES_PER_S)

    def _draw(self, transcript: Transcript, hint: str, urgent: bool, now: float) -> int:
        """Returns about how many bytes it sent."""
        state: dict[str, Any] = {}
        usage, prompting = self._setting.usage(), urgent or transcript.prompts or transcript.stops
        if self._shown != (shown := (transcript.revision, hint, wishes.ranks)):
            self._shown = shown
            if self._live and self._above_a_prompt and not prompting:
                self._live.replace(NOTHING)  # so that the log goes on where the user is looking
                self._live, self._above_a_prompt, self._tails = None, False, Tails()
                self._charted = self._curves_due = self._beat_due = 0
            state = self._state(transcript, hint)
        if tails := self._tails.next(transcript.logs, self._covered, now):
            state["tails"] = tails
        state["usage"] = widget_state.usage_of(usage)
        if self._charted != transcript.curves.revision and (urgent or now >= self._curves_due):
            self._charted, self._curves_due = transcript.curves.revision, now + _CURVES_EVERY_S
            state["curves"] = widget_state.curves_of(transcript.curves.charts())
        if now >= self._beat_due:
            self._beat_due, state["elapsed"] = now + _BEAT_EVERY_S, now - self._began
        sent = self._live.update(state) if self._live else len(repr(state))
        self._live = self._live or self._open(transcript, state)
        if "snapshot" in state:
            self._live.show_displays(list(map(bundle_of, self._rich)))
            sent += sum(row.shown.size for row in self._rich if row.shown)
        is_due = now > self._copy_due and self._copied != transcript.revision
        if (is_due or wishes.copy) and not self._above_a_prompt:
            self._copy_due, self._copied = now + _COPY_EVERY_S, transcript.revision
            is_wanted, wishes.copy = wishes.copy, False
            self._live.show_copy(output_so_far(transcript, self._rows), is_wanted)
        return sent

    def _state(self, transcript: Transcript, hint: str) -> dict[str, Any]:
        wanted = wishes.ranks
        self._rows = widget_state.latest_rows(transcript, self._setting.apart)
        self._odd = widget_state.first_odd_rows([*self._odd, *self._rows])
        board, self._rich = widget_state.rows_in_place(transcript, self._setting.apart, wanted)
        snapshot = widget_state.snapshot_of(transcript, self._rows, hint, wanted, self._odd, board)
        self._covered = read_ranks(",".join(ranks for ranks, _ in snapshot["texts"]))
        elapsed, busy = time.monotonic() - self._began, transcript.busy
        before = frozenset(transcript.states) if self._running is None else self._running
        if before - busy:
            self._ended.append((format_ranks(before - busy), round(elapsed, 1)))
        self._running = busy
        snapshot["ended"] = self._ended.copy()
        pictures = sorted([*board, *self._rows[::-1]], key=lambda row: row.ranks.isdisjoint(wanted))
        return {"snapshot": snapshot, "images": widget_state.images_in(pictures)}

    def _open(self, transcript: Transcript, state: dict[str, Any]) -> LiveOutputs:
        setting = self._setting
        world = {"nodes": list(setting.node_names), "perNode": setting.ranks_per_node}
        placeholder = (
            "Running on the ranks. The output shows here when the cell ends. "
            f"If it does not, `%spmd_output cell={transcript.cell}` has it."
        )
        state = state | {"world": world | {"plots": setting.plots}}
        live = LiveOutputs(state, placeholder, self._cell_id)
        live.widget.on_msg(lambda _, request, __: self._hear(request))
        return live

    def _hear(self, request: dict[str, Any]) -> None:
        if request.get("action") == "background":
            self._setting.to_background()
        else:
            wishes.expand(request.get("rank"))

    def note_prompt(self) -> None:
        self._above_a_prompt = True
        self._due = time.monotonic() + _MOVE_AFTER_S

    def finish(self, transcript: Transcript) -> None:
        updatable.pass_on_updates(transcript)
        if not (self._live or transcript.notices or transcript.has_output):
            return
        apart = self._setting.apart if transcript.logs else None
        outputs = static_outputs(transcript, apart, self._setting.plots, wishes.ranks)
        if self._live:
            fits = outputs and not (self._above_a_prompt or outputs[0].updatable)
            self._live.replace(outputs.pop(0)[:2] if fits else NOTHING)
        updatable.show(outputs)
