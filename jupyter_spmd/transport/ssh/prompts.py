"""What one login says to the user and asks of them."""

from __future__ import annotations

import re

from ..base import NeedsUser, User

APPROVAL_TIMEOUT_S = 180  # for a push to a phone, or a touch of a key
REPLY_TIMEOUT_S = 30  # a server may wait for DNS or a directory of users
LONG_WAIT_S = 2  # after which a banner may explain the wait

_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The server's words may not move the cursor or rewrite what we have shown."""
    return _CONTROLS.sub("", text)


def needs_user(name: str, what: str) -> NeedsUser:
    return NeedsUser(f"Logging in to {name} needs {what}. Run %spmd_status to be asked for it.")


class Conversation:
    """Remembers whether a login has needed the user. The thread that logs in calls it."""

    def __init__(self, name: str, user: User) -> None:
        self._name, self._user = name, user
        self._held: list[str] = []
        self.is_attended = user.is_present()
        self.needs_user_again = False  # so a login like this one may not be tried unattended

    def involve_user(self, what: str) -> None:
        """Call before a step that every login would need the user for."""
        self.needs_user_again = True
        self._require_user(what)

    def hold(self, text: str) -> None:
        """For banners, which matter only if the login then asks or waits for something."""
        self._held.append(text)

    def flush(self) -> None:
        text, self._held = printable("\n".join(self._held)).strip("\n"), []
        if text.strip():
            self._user.tell(text)

    def tell(self, text: str) -> None:
        self.hold(text)
        self.flush()

    def ask(self, prompt: str, secret: bool = True) -> str:
        """An input box has one line, so any before the last are printed above it."""
        above, _, line = printable(prompt).rstrip().rpartition("\n")
        self._require_user(f"an answer to {line!r}")
        self.tell(above)
        return self._user.ask(f"{line} ", secret)

    def _require_user(self, what: str) -> None:
        if not self.is_attended:
            raise needs_user(self._name, what)
