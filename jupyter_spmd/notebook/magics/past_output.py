"""What %spmd_output shows of a cell: each rank's exact text, and then the rich displays."""

from __future__ import annotations

from collections.abc import Iterable

from IPython.display import display

from ...output.exact import ExactOutput
from ...output.transcript import Transcript
from ...output.wording import count
from ...protocol.events import Cleared, Display, Event, Started
from ...protocol.ranks import Ranks, name_ranks

MAX_PRINTED_CHARS = 2_000_000  # Jupyter's server drops faster output
MAX_DISPLAYS = 500


def show_exactly(events: Iterable[Event], ranks: Ranks, rich: bool) -> None:
    exact, transcripts = ExactOutput(ranks), list[Transcript]()
    for event in events:
        exact.apply(event)
        if isinstance(event, Started):
            transcripts.append(Transcript(ranks))
        if rich and transcripts and isinstance(event, Started | Display | Cleared):
            transcripts[-1].apply(event)
    _print_text(exact.under_headings())
    rows = [row for transcript in transcripts for row in transcript.rows() if row.shown]
    kept = [(row, row.shown) for row in rows if row.shown and row.shown.data][:MAX_DISPLAYS]
    for row, shown in kept:
        print(f"── displayed by {name_ranks(row.ranks)} ──", flush=True)
        display(shown.data, raw=True, metadata=shown.metadata)
    if rest := len(rows) - len(kept):
        print(f"… {count(rest, 'more display')}. Choose fewer ranks=, or save them to files.")


def _print_text(shown: str) -> None:
    print(shown[:MAX_PRINTED_CHARS], end="")
    if (rest := len(shown) - MAX_PRINTED_CHARS) > 0:
        print(
            f"\n… {count(rest, 'more character')}. Choose fewer ranks=, or get all of the text "
            "from jupyter_spmd.current().output()."
        )
