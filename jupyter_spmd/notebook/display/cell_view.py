"""A cell's output in the notebook: a widget while it runs, static output once it has ended."""

from __future__ import annotations

import time
from typing import Any

from IPython.display import display

from ...client.ui.frontend import Setting, View, next_refresh
from ...output.rows import Row
from ...output.transcript import Transcript
from ...protocol.ranks import Ranks, format_ranks, read_ranks
from .live_outputs import NOTHING, LiveOutputs
from .rank_tails import Tails
from .saved_output import output_so_far, static_outputs
from .widget_state import first_odd_rows, images_in, latest_rows, snapshot_of, usage_of

_APPEAR_AFTER_S = 0.3  # so that a quick cell pays nothing for a widget
_MOVE_AFTER_S = 1.5  # so that it stays put while the user steps
_COPY_EVERY_S = 5.0
_BYTES_PER_S = 400_000  # Jupyter may be at the far end of a slow link

_expanded: tuple[int, ...] = ()


def note_expanded(rank: object) -> None:
    """The user has opened this rank, so snapshots should hold it. Any thread may call this."""
    global _expanded
    _expanded = (rank,) if isinstance(rank, int) else ()


class NotebookView(View):
    """Owns one cell's outputs, and knows what they last showed. The user's thread calls it."""

    def __init__(self, setting: Setting, live: bool = True) -> None:
        """Unless `live`, it shows nothing before the end."""
        self._setting, self._is_live = setting, live
        self._began = time.monotonic()
        self._due, self._copy_due = self._began + _APPEAR_AFTER_S, self._began + _COPY_EVERY_S
        self._live: LiveOutputs | None = None
        self._shown: tuple[object, ...] = ()
        self._rows: list[Row] = []
        self._odd: list[Row] = []  # kept after they have scrolled away
        self._copied = -1  # the transcript's revision
        self._covered: Ranks = frozenset()  # those whose text is in the snapshot
        self._tails = Tails()
        self._above_a_prompt = False
        self._running: Ranks | None = None
        self._ended: list[tuple[str, float]] = []  # ranks, and how long they took
        note_expanded(None)

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        if (now := time.monotonic()) < self._due and not urgent:
            return
        sent = 0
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
        if self._shown != (shown := (transcript.revision, hint, _expanded)):
            self._shown = shown
            if self._live and self._above_a_prompt and not prompting:
                self._live.replace(NOTHING)  # so that the log goes on where the user is looking
                self._live, self._above_a_prompt, self._tails = None, False, Tails()
            state = self._state(transcript, hint)
        if tails := self._tails.next(transcript.logs, self._covered, now):
            state["tails"] = tails
        state["usage"] = usage_of(usage)
        if not self._live:
            self._live = self._open(transcript, state)
            return len(repr(state))
        if (
            now > self._copy_due
            and self._copied != transcript.revision
            and not self._above_a_prompt
        ):
            self._copy_due, self._copied = now + _COPY_EVERY_S, transcript.revision
            self._live.show_copy(output_so_far(transcript, self._rows))
        return self._live.update(state)

    def _state(self, transcript: Transcript, hint: str) -> dict[str, Any]:
        self._rows = latest_rows(transcript, self._setting.apart)
        self._odd = first_odd_rows([*self._odd, *self._rows])
        snapshot = snapshot_of(transcript, self._rows, hint, _expanded, self._odd)
        self._covered = read_ranks(",".join(ranks for ranks, _ in snapshot["texts"]))
        elapsed, busy = time.monotonic() - self._began, transcript.busy
        before = frozenset(transcript.states) if self._running is None else self._running
        if before - busy:
            self._ended.append((format_ranks(before - busy), round(elapsed, 1)))
        self._running = busy
        snapshot |= {"elapsed": elapsed, "ended": self._ended.copy()}
        return {"snapshot": snapshot, "images": images_in(self._rows)}

    def _open(self, transcript: Transcript, state: dict[str, Any]) -> LiveOutputs:
        world = {"nodes": list(self._setting.node_names), "perNode": self._setting.ranks_per_node}
        placeholder = (
            "Running on the ranks. The output shows here when the cell ends. "
            f"If it does not, `%spmd_output cell={transcript.cell}` has it."
        )
        live = LiveOutputs(state | {"world": world}, placeholder)
        live.widget.on_msg(lambda _, content, __: note_expanded(content.get("rank")))
        return live

    def note_prompt(self) -> None:
        self._above_a_prompt = True
        self._due = time.monotonic() + _MOVE_AFTER_S

    def finish(self, transcript: Transcript) -> None:
        if not (self._live or transcript.notices or transcript.has_output):
            return
        outputs = static_outputs(transcript, self._setting.apart if transcript.logs else None)
        if self._live:
            self._live.replace(outputs.pop(0) if outputs and not self._above_a_prompt else NOTHING)
        for data, metadata in outputs:
            display(data, raw=True, metadata=metadata)
