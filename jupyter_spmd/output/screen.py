"""What a terminal would leave of a line after its carriage returns, erasures and backspaces."""

from __future__ import annotations

import re

from .wording import without_colour

MAX_LINE_CHARS = 10_000
CURSOR_UP = re.compile(r"\x1b\[([0-9]{0,3})[AF]")
# As in `[00:03<00:07, 9.52it/s`, which tqdm's postfix and a bracket follow.
BAR_TIMES = r"\[[0-9:]{5,12}(?:<[0-9:?]{1,12})?, +[0-9.?]{1,12} ?(?:[\w ]{1,20}/s|s/[\w ]{1,20})"

_TEXT_AFTER_BAR = re.compile(rf"({BAR_TIMES}[^]\r\n]{{0,1000}}\]) *(?=[^\s\x1b]|\x1b\[[0-9;]+m\S)")
_ESCAPE = re.compile(r"\x1b(?!\[[0-9;]*m)")  # all but colours
_TO_START = re.compile(r"\x1b\[[01]?G|(?=\x1b\[2K)")
_NO_COLOUR = r"\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b\][^\a\x1b]{0,2000}(?:\a|\x1b\\)|\x1b[()][A-Z]|\a"
_IGNORED = re.compile(_NO_COLOUR)
_LEAVES_NO_MARK = re.compile(rf"(?:(?!\x1b\[[02]?K)(?:{_NO_COLOUR})|\x1b(?:\[[0-?]*m?)?|\x08)*")
_BACKSPACES = re.compile("(\b+)")


def unfinished(line: str) -> str:
    """All that will matter of a line that may go on."""
    *earlier, last = _TO_START.sub("\r", line).split("\r")
    if earlier and _LEAVES_NO_MARK.fullmatch(last):
        return f"\r{_last_written(earlier)[: MAX_LINE_CHARS + 1]}\r{last[-100:]}"
    last = _backspaced(last) + last[len(last.rstrip("\b")) :]  # these have only moved the cursor
    return ("\r" if earlier else "") + last[: MAX_LINE_CHARS + 1]


def split_off_bar(line: str) -> tuple[str, str]:
    """tqdm leaves the cursor after its bar, so a `print` lands there. Returns the bar and that."""
    _, redrawn, last = line.rpartition("\r")
    if not (redrawn and (end := _TEXT_AFTER_BAR.search(last))):
        return "", line
    return "\r" + last[: end.end(1)], last[end.end() :]


def as_lines(text: str) -> str:
    """Without colours, and with each drawing of a bar as a line of its own."""
    text = without_colour(text) if "\x1b" in text else text
    if "/s" in text or "s/" in text:
        text = _TEXT_AFTER_BAR.sub("\\1\n", text)
    return text.replace("\r", "\n")


def has_controls(text: str) -> bool:
    return "\r" in text or "\b" in text or "\a" in text or bool(_ESCAPE.search(text))


def visible(line: str) -> str:
    """It keeps the colours, and is cut to the limit."""
    if has_controls(line):
        line = _backspaced(_IGNORED.sub("", _last_written(_TO_START.sub("\r", line).split("\r"))))
    return line if len(line) <= MAX_LINE_CHARS else line[:MAX_LINE_CHARS] + " … (line cut)"


def _last_written(parts: list[str]) -> str:
    return next((part for part in reversed(parts) if not _LEAVES_NO_MARK.fullmatch(part)), "")


def _backspaced(line: str) -> str:
    if "\b" not in line:
        return line
    kept: list[str] = []
    for at, piece in enumerate(_BACKSPACES.split(line.rstrip("\b"))):
        if at % 2:
            del kept[-len(piece) :]
        else:
            kept += piece
    return "".join(kept)
