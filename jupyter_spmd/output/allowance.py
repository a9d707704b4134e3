"""Bounding what a debugger's commands print, which the cell saves as it is."""

from __future__ import annotations

from dataclasses import replace

from ..protocol.events import Display, Text

_LINE_CHARS = 10_000
_COMMAND_CHARS = 100_000
_SESSION_CHARS = 500_000
_LEAST_CHARS = 2_000  # for each command, once the session's share is used up


class Allowance:
    """Counts what one debugger has shown. The thread that prompts calls it."""

    def __init__(self) -> None:
        self._session_left, self._left, self._column = _SESSION_CHARS, _COMMAND_CHARS, 0

    def renew(self) -> None:
        """A new command has been typed."""
        self._left, self._column = max(_LEAST_CHARS, min(_COMMAND_CHARS, self._session_left)), 0

    def admit(self, event: Text | Display) -> Text | Display | None:
        """As much of it as may be shown."""
        if isinstance(event, Display):
            return event
        if self._left <= 0:
            return None
        text = "".join(map(self._cut, event.text.splitlines(keepends=True)))
        kept, self._left = text[: self._left], self._left - len(text)
        self._session_left -= len(kept)
        if self._left <= 0:
            kept += "\n… the rest is left out. Print a part of it, or write it to a file.\n"
        return replace(event, text=kept) if kept else None

    def _cut(self, line: str) -> str:
        body, room = line.rstrip("\r\n"), _LINE_CHARS - self._column
        end = line[len(body) :]
        self._column = 0 if end else self._column + len(body)
        if len(body) <= room:
            return line
        return (f"{body[:room]}… (line cut)" if room >= 0 else "") + end
