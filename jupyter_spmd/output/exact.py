"""Each rank's text in full: nothing merged, overwritten or left out."""

from __future__ import annotations

from ..protocol.events import Display, Event, Finished, Notice, Started, Text
from ..protocol.ranks import Ranks, name_ranks, ranks_by_value


class ExactOutput:
    """Owns each wanted rank's text so far."""

    def __init__(self, wanted: Ranks) -> None:
        self._wanted = wanted
        self._pieces: dict[int, list[str]] = {}

    def apply(self, event: Event) -> None:
        match event:
            case Started():
                text = ""
            case Text():
                text = event.text
            case Display():
                text = f"{event.data.get('text/plain', '')}\n"
            case Finished(failure=failure) if failure:
                text = f"{failure.traceback or failure.summary}\n"
            case Notice(aside=False):
                for pieces in self._pieces.values():
                    pieces.append(f"\n[{event.text}]\n")
                return
            case _:
                return
        for rank in event.ranks & self._wanted:
            self._pieces.setdefault(rank, []).append(text)

    def by_rank(self) -> dict[int, str]:
        return {rank: "".join(self._pieces[rank]) for rank in sorted(self._pieces)}

    def under_headings(self) -> str:
        """Ranks with the same text share one."""
        shown = "".join(
            f"── {name_ranks(ranks)} ──\n{text.removesuffix(chr(10)) or '(no output)'}\n"
            for text, ranks in ranks_by_value(self.by_rank()).items()
        )
        return shown or "That cell did not run on those ranks.\n"
