"""Putting a login's questions to the user."""

from __future__ import annotations

import threading

from ...transport.base import NeedsUser
from . import frontend


class _User:
    def is_present(self) -> bool:
        return not threading.current_thread().daemon

    def ask(self, prompt: str, secret: bool) -> str:
        try:
            if self.is_present():
                return frontend.active.read(prompt, secret)
        except (EOFError, NotImplementedError, OSError):  # no input channel, or a closed stdin
            pass
        raise NeedsUser(
            f"The login asks {prompt.strip()!r}, and there is no way to prompt for that here. "
            "Run it in JupyterLab, Notebook, VS Code or a terminal."
        )

    def tell(self, text: str) -> None:
        if self.is_present():
            print(text, flush=True)


USER = _User()
