"""The errors that users see."""

from __future__ import annotations


class SpmdError(Exception):
    """Something could not be done. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own code.
        return [f"\x1b[31mSpmdError\x1b[0m: {self}"]


class Interrupted(KeyboardInterrupt):
    """The user's interrupt, with what became of the work."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mInterrupted\x1b[0m: {self}"]
