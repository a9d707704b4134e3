"""A session's way to its user."""

from __future__ import annotations

import threading

from ...transport.base import NeedsUser
from .frontend import Frontend


class UserInterface:
    """Owns the front end, which `%load_ext` replaces, and puts a login's questions to it."""

    def __init__(self) -> None:
        self.frontend = Frontend()

    def is_present(self) -> bool:
        """Only the user's own threads may prompt. All of ours are daemons."""
        return not threading.current_thread().daemon

    def ask(self, prompt: str, secret: bool) -> str:
        try:
            if self.is_present():
                return self.frontend.read(prompt, secret)
        except (EOFError, NotImplementedError, OSError):  # no input channel, or a closed stdin
            pass
        raise NeedsUser(
            f"The login asks {prompt.strip()!r}, and there is no way to prompt for that here. "
            "Run it in JupyterLab, Notebook, VS Code or a terminal."
        )

    def tell(self, text: str) -> None:
        if self.is_present():
            self.frontend.tell(text)
