"""The ranks' working folder is a path, since users delete the folder and clone it anew."""

from __future__ import annotations

import os
from pathlib import Path

from ...protocol.errors import SpmdError


class WorkingFolder:
    def __init__(self) -> None:
        self.path = Path.cwd()

    def enter(self) -> None:
        try:
            os.chdir(self.path)
        except OSError as error:
            raise SpmdError(
                f"the working folder {self.path} cannot be entered ({error.strerror})."
            ) from None
