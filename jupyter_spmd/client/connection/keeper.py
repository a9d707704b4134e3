"""Getting a dropped link back: by a background thread, or by the user if the login needs them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...jobs import read_journal
from ...output.wording import duration
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.events import Event
from ...transport.base import NeedsUser, TransportError
from ..ui import frontend
from ..ui.interrupts import interrupts_raise
from ..ui.login_prompts import USER
from .requests import HubConnection, Minder

if TYPE_CHECKING:
    from .job_link import JobLink

_IDLE_TICK_S = 5.0
_SHORTEST_GAP_S = 0.5
_LONGEST_GAP_S = 30.0  # each try that gets through asks squeue
_LAST_WORD_S = 1.0
_WAKE_S = 0.1


class Keeper(Minder):
    def __init__(self, link: JobLink, connection: HubConnection) -> None:
        self._link, self._connection = link, connection
        self._wake = threading.Event()
        self._problem: SpmdError | None = None  # why the last try failed
        self._waiters: set[int] = set()  # threads in which the user waits for the hub
        self._shown_since: float | None = None
        self._last_word: str | None = None  # what stays in the cell, if it has shown anything
        connection.minder = self
        threading.Thread(target=self._keep, name="spmd-keeper", daemon=True).start()

    def note_drop(self) -> bool:
        self._wake.set()
        return True

    def _keep(self) -> None:
        connection, up_at = self._connection, time.monotonic()
        while not connection.lost:
            self._wake.clear()
            if connection.line.is_dialled:
                if connection.is_up:
                    up_at, self._problem = time.monotonic(), None
                    self._link.limit.check(self._link.ask_state)
                self._wake.wait(_IDLE_TICK_S)
                continue
            # A refusal is not tried again unasked, as failed logins get accounts locked.
            if self._problem is None or isinstance(self._problem, TransportError | NeedsUser):
                self._try()
            time.sleep(_SHORTEST_GAP_S)
            if not connection.line.is_dialled:
                self._wake.wait(min((time.monotonic() - up_at) / 20, _LONGEST_GAP_S))
        if connection.ending:
            with contextlib.suppress(SpmdError):  # the next magic will find out
                self._link.check_alive()

    def _try(self) -> None:
        try:
            self._link.redial()
        except SpmdError as error:
            self._problem = error
        else:
            self._problem = None

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """The user waits in this block, so they are told of drops, and asked to log in."""
        thread = threading.get_ident()
        if thread in self._waiters:
            yield
            return
        if USER.is_present():
            self._waiters.add(thread)
        try:
            self._wait_for_link()
            yield
        except KeyboardInterrupt as interrupt:
            if self._shown_since and type(interrupt) is KeyboardInterrupt:
                raise Interrupted("No longer waiting for the link. The ranks run on.") from None
            raise
        finally:
            if thread in self._waiters:
                self._waiters.remove(thread)
                if self._last_word is not None:
                    frontend.active.progress(self._last_word, final=True)
                self._shown_since = self._last_word = None

    def _wait_for_link(self) -> None:
        while self.attend():
            time.sleep(_WAKE_S)
        if not (self._connection.is_up or self._connection.lost or USER.is_present()):
            raise SpmdError(f"Nothing was done: reconnecting to {self._link.job.title}.")

    def attend(self) -> bool:
        connection, job = self._connection, self._link.job
        if threading.get_ident() not in self._waiters or connection.lost:
            return False
        if connection.is_up:
            if self._shown_since:
                waited = duration(max(1, time.time() - self._shown_since))
                self._shown_since, self._last_word = None, f"Reconnected after {waited}."
                frontend.active.progress(self._last_word)
            return False
        if not (job.record.local or connection.ending):
            if not self._shown_since:
                self._shown_since, self._last_word = time.time(), ""
                self._wake.set()
            frontend.active.progress(self._why_waiting())
        if self._problem and not isinstance(self._problem, TransportError):
            self._try_with_user()
        return True

    def _why_waiting(self) -> str:
        title, out = self._link.job.title, "Interrupt to stop waiting."
        if isinstance(self._problem, TransportError):
            out += f"\n{self._problem}"
        elif self._link.is_suspended:
            return (
                f"SLURM has suspended {title[0].lower()}{title[1:]}. It keeps its variables. {out}"
            )
        return f"{title}: reconnecting… The ranks run on. {out}"

    def _try_with_user(self) -> None:
        with interrupts_raise():
            self._try()
        if self._problem and not isinstance(self._problem, TransportError):
            raise SpmdError(
                f"{self._problem}\n{self._link.job.title} is not affected, and a cell that "
                "was running carries on. Run %spmd_output or %spmd_status to try again."
            )

    @property
    def says_reconnecting(self) -> bool:
        return self._shown_since is not None

    def warning(self) -> str:
        link = self._link
        return "" if self._connection.ending else link.limit.warning(link.job.title)

    def wait_for_last_word(self) -> None:
        # SLURM signals each process by itself, so ranks may go before the hub has heard.
        deadline = time.monotonic() + _LAST_WORD_S * (not self._link.job.record.local)
        while not self._connection.ending and time.monotonic() < deadline:
            time.sleep(_WAKE_S)

    def missed(self, task: int, position: int) -> Iterator[Event]:
        link = self._link
        if link.is_releasing or link.released:
            return
        with interrupts_raise(), contextlib.suppress(SpmdError):
            link.check_alive()
            if link.ended:
                yield from read_journal.events_of_tasks(link.job, [task], position)
