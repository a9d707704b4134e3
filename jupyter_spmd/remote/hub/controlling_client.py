"""Which notebook is in control, whether it is there, and for how long nobody has been."""

from __future__ import annotations

import math
import time

from ...protocol.codec import encode
from ...protocol.errors import SpmdError
from ...protocol.events import Event, Prompted
from ...protocol.messages import ControlTaken
from .peers import Peers
from .prompt_owners import PromptOwners
from .requests import Caller

_PROMPT_GRACE_S = 300  # prompts wait this long for a notebook that may be reconnecting
_SUSPENDED_AFTER_S = 10


class Control:
    """Owns the name of the notebook in control, and the time since anyone used the job."""

    def __init__(self, peers: Peers, owners: PromptOwners, is_local: bool) -> None:
        self._peers, self._owners = peers, owners
        self._grace = 0 if is_local else _PROMPT_GRACE_S
        self.notebook: bytes | None = None  # it stays so while it is away
        self.used_at = time.monotonic()
        self._looked_at = math.inf

    @property
    def is_attended(self) -> bool:
        """Whether a notebook is in control, and is there or may be back in a moment."""
        if not self.notebook:
            return False
        absence = self._peers.absence(self.notebook)
        return absence is None or absence < self._grace

    @property
    def is_connected(self) -> bool:
        return self.notebook is not None and self._peers.absence(self.notebook) is None

    def check(self, caller: Caller) -> None:
        if caller.peer != self.notebook:
            raise SpmdError(
                "Another notebook has taken control of this allocation. "
                "Run %allocate again to take it back."
            )

    def after(self, event: Event, _: object) -> None:
        if isinstance(event, Prompted) and not self.is_attended:
            self._owners.end_questions()

    def hand_to(self, peer: bytes) -> None:
        if self.notebook and self.notebook != peer:
            self._owners.let_go(self.notebook, vanished=True)
            self._peers.send(self.notebook, encode(ControlTaken()))
        self.notebook, self.used_at = peer, time.monotonic()

    def note_gone(self, peer: bytes) -> None:
        if peer != self.notebook:
            self._owners.let_go(peer, vanished=True)

    def has_users(self) -> bool:
        """Call every second, as this is what finds out who has gone."""
        self._peers.beat(keep=self.notebook)
        if self.notebook and not self.is_attended:
            self._owners.let_go(self.notebook, vanished=True)
            self._owners.end_questions()
        # Nobody could use a job that was suspended, so that time is not idleness.
        looked_at, self._looked_at = self._looked_at, time.monotonic()
        was_suspended = self._looked_at - looked_at > _SUSPENDED_AFTER_S
        return bool(self._owners.by_rank) or was_suspended or self.is_connected
