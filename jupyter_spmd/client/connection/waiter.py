"""What a user who waits for the hub is told of the link, and asking them to log in again."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from ...output.wording import duration
from ...protocol.errors import Interrupted, SpmdError
from ..ui.interrupts import interrupts_raise
from ..ui.user_interface import UserInterface
from .job_monitor import JobMonitor
from .link_state import LinkMachine, Phase

_WAKE_S = 0.1


class Waiter:
    """Owns the line that says "reconnecting". It acts only in threads where the user waits."""

    def __init__(
        self,
        machine: LinkMachine,
        monitor: JobMonitor,
        ui: UserInterface,
        redial: Callable[[], None],
    ) -> None:
        self._machine, self._monitor, self.ui, self._redial = machine, monitor, ui, redial
        self._threads: set[int] = set()
        self._shown_since: float | None = None
        self._final_message: str | None = None  # what stays in the cell, if it has shown anything

    @property
    def says_reconnecting(self) -> bool:
        return self._shown_since is not None

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """The user waits in this block, so they are told of drops, and asked to log in."""
        thread = threading.get_ident()
        if thread in self._threads:
            yield
            return
        if self.ui.is_present():
            self._threads.add(thread)
        try:
            self._wait_for_link()
            yield
        except KeyboardInterrupt as interrupt:
            if self._shown_since and type(interrupt) is KeyboardInterrupt:
                raise Interrupted("No longer waiting for the link. The ranks run on.") from None
            raise
        finally:
            if thread in self._threads:
                self._threads.remove(thread)
                if self._final_message is not None:
                    self.ui.frontend.progress(self._final_message, final=True)
                self._shown_since = self._final_message = None

    def _wait_for_link(self) -> None:
        while self.attend():
            time.sleep(_WAKE_S)
        state = self._machine.state
        if state.is_resumable and state.phase is not Phase.CONNECTED and not self.ui.is_present():
            raise SpmdError(f"Nothing was done: reconnecting to {self._monitor.job.title}.")

    def attend(self) -> bool:
        """Call while waiting for a reply. Returns whether the wait is for the link itself."""
        state = self._machine.state
        if threading.get_ident() not in self._threads or not state.is_resumable:
            return False
        if state.phase is Phase.CONNECTED:
            if self._shown_since:
                waited = duration(max(1, time.time() - self._shown_since))
                self._shown_since, self._final_message = None, f"Reconnected after {waited}."
                self.ui.frontend.progress(self._final_message)
            return False
        if not (self._monitor.job.record.local or state.hub_ending):
            if not self._shown_since:
                self._shown_since, self._final_message = time.time(), ""
                self._machine.wake.set()
            self.ui.frontend.progress(
                self._why(state.problem if state.phase is Phase.DOWN else None)
            )
        if state.needs_user:
            self._log_in()
        return True

    def _why(self, problem: SpmdError | None) -> str:
        title, out = self._monitor.job.title, "Interrupt to stop waiting."
        if problem:
            out += f"\n{problem}"
        elif self._monitor.is_suspended:
            return (
                f"SLURM has suspended {title[0].lower()}{title[1:]}. It keeps its variables. {out}"
            )
        return f"{title}: reconnecting… The ranks run on. {out}"

    def _log_in(self) -> None:
        with interrupts_raise():
            self._redial()
        if (state := self._machine.state).needs_user:
            raise SpmdError(
                f"{state.problem}\n{self._monitor.job.title} is not affected, and a cell that "
                "was running carries on. Run %spmd_output or %spmd_status to try again."
            )
