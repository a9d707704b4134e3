"""The errors that users see."""

from __future__ import annotations

import enum


class Code(enum.Enum):
    """What a caller may want to know of an error, so that none has to read its text."""

    BUSY = "busy"  # the ranks are running something else
    LOOP_ENDED = "loop ended"  # before the step that was waited for
    NO_MODULE = "no module"  # a value needs one that is not installed where it has arrived
    NO_START = "no start"  # the job began, but its ranks never answered
    OTHER_SHARDING = "other sharding"  # than a snapshot in memory has, so only its disk copy loads


class SpmdError(Exception):
    """Something could not be done. The message names the cause and the next step."""

    def __init__(self, *args: object, code: Code | None = None) -> None:
        super().__init__(*args)
        self.code = code

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own code.
        return [f"\x1b[31mSpmdError\x1b[0m: {self}"]


class EarlierFailure(SpmdError):
    """A cell was refused because of this task, which ran in the background."""

    def __init__(self, reason: str, task: int) -> None:
        super().__init__(reason)
        self.task = task


class Interrupted(KeyboardInterrupt):
    """The user's interrupt, with what became of the work."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mInterrupted\x1b[0m: {self}"]
