"""Where progress and output are shown. Plain text, unless the notebook installs its own."""

from __future__ import annotations

import _thread
import getpass
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...output.streaming import RowStream
from ...output.transcript import Transcript
from ...output.wording import without_colour
from ...protocol.events import Display, Text
from ...protocol.ranks import Ranks
from ...protocol.usage import Usage

_ERASE_LINE = "\r\x1b[K"


@dataclass(frozen=True)
class Setting:
    """What a view needs besides the transcript."""

    ranks_per_node: int
    node_names: Sequence[str]
    usage: Callable[[], Usage]
    apart: Ranks | None = None  # to show only these ranks, and unmerged
    plots: bool = False  # the curves come first
    to_background: Callable[[], object] = bool


class View:
    """Shows one task. This base shows nothing."""

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        """Called often. `urgent` means that a prompt follows, so all output has to show now."""

    def note_prompt(self) -> None:
        """The user has been prompted, below what this shows."""

    def finish(self, transcript: Transcript) -> None:
        pass


class TextView(View):
    """In a terminal, a progress bar is redrawn on the last line. Elsewhere it shows as it ends."""

    def __init__(self, apart: Ranks | None = None) -> None:
        self._stream = RowStream(apart)
        self._said: set[str] = set()
        self._due = 0.0
        self._drawn = ""

    def refresh(self, transcript: Transcript, hint: str, urgent: bool = False) -> None:
        if (now := time.monotonic()) < self._due and not urgent:
            return
        lines = [str(row) for row in self._stream.take(transcript, now, urgent)]
        origins = [text for _, text in transcript.origins()] if transcript.ended else []
        news = [
            text
            for text in (*origins, *transcript.notices, hint)
            if text and text not in self._said
        ]
        self._said.update(news)
        bar = ""
        if self._stream.open and sys.stdout.isatty():
            width = shutil.get_terminal_size().columns - 1
            bar = without_colour(str(self._stream.open[-1]))[:width]
        if lines or news or bar != self._drawn:
            erase = _ERASE_LINE if self._drawn else ""
            print(erase + "\n".join([*lines, *news, bar]), end="", flush=True)
            self._drawn = bar
        self._due = next_refresh(now)

    def finish(self, transcript: Transcript) -> None:
        self.refresh(transcript, "", urgent=True)


class Frontend:
    """Owns the progress line, and knows what the user's thread is waiting for.

    That thread calls it. The panel's and the widget's read it, and may end a wait.
    """

    logs_above_prompts = False  # whether a cell's log is out of sight while the user steps

    def __init__(self) -> None:
        self.prompt: tuple[str, bool] | None = None  # its text, and whether it is secret
        self.is_following = self.wants_background = False
        self.progress_text = ""
        self._is_withdrawing = False

    def send_to_background(self) -> bool:
        """False if no cell is being followed."""
        self.wants_background = is_following = self.is_following
        if is_following:
            self.withdraw_prompt()
        return is_following

    def withdraw_prompt(self) -> None:
        """Only an interrupt ends the wait at one, so this sends one that is not the user's."""
        if self.prompt:
            self._is_withdrawing = True
            _thread.interrupt_main()

    def was_withdrawal(self) -> bool:
        """Of the interrupt that has just come."""
        was, self._is_withdrawing = self._is_withdrawing, False
        return was

    def cell_number(self) -> int | None:
        return None

    def cell_id(self) -> str:
        """Jupyter's, if the page sends one."""
        return ""

    def is_restarting(self) -> bool:
        """Whether the interrupt that has just come is the first step of a kernel restart."""
        return False

    def view(self, setting: Setting) -> View:
        return TextView(setting.apart)

    def read(self, prompt: str, secret: bool) -> str:
        self.prompt, self._is_withdrawing = (prompt, secret), False
        try:
            return getpass.getpass(prompt) if secret else input(prompt)
        finally:
            self.prompt = None

    def tell(self, text: str) -> None:
        print(text, flush=True)

    def show(self, output: Text | Display) -> None:
        """One rank's output as it is, so that pdb looks as it does locally."""
        text = output.text if isinstance(output, Text) else f"{output.data.get('text/plain', '')}\n"
        print(text, end="", flush=True)

    def progress(self, text: str, final: bool = False) -> None:
        """Show how `allocate` is getting on. The final text stays, and may be empty."""
        if text and text != self.progress_text:
            print(text, flush=True)
        self.progress_text = "" if final else text


def next_refresh(began: float) -> float:
    """At most five a second, and at most a fifth of the time."""
    now = time.monotonic()
    return now + max(0.2, 4 * (now - began))
