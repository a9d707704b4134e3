"""Finished cells' displays that a later cell may still update, as it does a progress bar."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from IPython.display import DisplayHandle, display

from ...output.displays import Shown
from ...output.rows import Row
from ...output.transcript import Transcript
from .saved_output import Output, bundle_of

_MOST_KEPT = 200

_shown: dict[DisplayHandle, Row] = {}


def show(outputs: Iterable[Output]) -> None:
    for data, metadata, row in outputs:
        handle = display(data, raw=True, metadata=metadata, display_id=bool(row) or None)
        if row:
            _shown[handle] = replace(row, shown=None, variants=())
        if len(_shown) > _MOST_KEPT:
            del _shown[next(iter(_shown))]


def pass_on_updates(transcript: Transcript) -> None:
    """Each follows the first of the ranks that it stands for."""
    updates, transcript.updates = transcript.updates, {}
    for handle, row in _shown.items() if updates else ():
        if update := (by_rank := updates.get(row.display_id, {})).get(first := min(row.ranks)):
            ranks = frozenset(rank for rank in row.ranks if by_rank.get(rank) is update)
            text = str(update.data.get("text/plain", ""))
            shown = Shown(update.data, update.metadata, "", 0)
            data, metadata = bundle_of(replace(row, ranks=ranks | {first}, text=text, shown=shown))
            handle.update(data, raw=True, metadata=metadata)
