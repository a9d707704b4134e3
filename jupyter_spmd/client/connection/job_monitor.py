"""Asking the scheduler about a job: its state, its time limit, and whether it has ended."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from ...jobs import known, read_journal
from ...jobs.end_reason import how_it_ended
from ...jobs.job import Job
from ...protocol.errors import SpmdError
from ...protocol.events import Event
from ...protocol.snapshots import SnapshotInfo
from ...schedulers import base
from ...transport.base import TransportError
from ..ui.interrupts import interrupts_raise
from .link_state import LinkEvent, LinkMachine, Phase
from .time_limit import TimeLimit

_FRESH_STATE_S = 2.0
_END_REASON_S = 1.0  # for the hub to say that it is ending, or the nodes to write down why it went
_WAKE_S = 0.1


class JobMonitor:
    """Owns the job's latest state and the lock on its login. Any thread may call it."""

    def __init__(self, job: Job, machine: LinkMachine, on_ended: Callable[[], None]) -> None:
        self.job, self._machine, self._on_ended = job, machine, on_ended
        self.state = base.JobState(base.Phase.UNKNOWN)
        self.limit = TimeLimit()
        self.snapshot: SnapshotInfo | None = None  # as last heard
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def login(self) -> Iterator[None]:
        """One thread at a time uses the login, and leaves no shell on the login node."""
        with self._lock, contextlib.closing(self.job.site.shell):
            yield

    @property
    def is_suspended(self) -> bool:
        return self.state.name in ("SUSPENDED", "STOPPED")

    @property
    def _can_resume(self) -> bool:
        return bool((snapshot := self.snapshot) and snapshot.outlasts_job)

    def note_state(self, state: base.JobState) -> None:
        self.state = state
        self.limit.note(state)
        known.note_deadline(self.job.record, self.limit.deadline)

    def refresh_state(self) -> None:
        """The time limit may have been changed. A slow controller holds nobody up."""
        if self.job.record.has_slurm and not self.limit.is_fresh:
            asking = threading.Thread(target=self.ask_state, name="spmd-state", daemon=True)
            asking.start()
            asking.join(_FRESH_STATE_S)

    def ask_state(self) -> None:
        """It may get no answer: where a site allows one session, the relay may hold that."""
        with self.login(), contextlib.suppress(SpmdError):
            state = None if self._machine.state.ending else self.job.state()
            if state and state.phase is base.Phase.RUNNING:
                self.note_state(state)

    def warning(self) -> str:
        """What a cell should say about the time limit."""
        if self._machine.state.hub_ending or not (warning := self.limit.warning(self.job.title)):
            return ""
        if self._can_resume:
            return f"{warning} In the next job, %spmd_resume goes on from the last snapshot."
        return f"{warning} Save what you need, or have %spmd_keep do that."

    def check_alive(self) -> None:
        """Find out whether the job has ended. Not being able to tell leaves it held."""
        if self._machine.state.is_releasing or self._machine.state.is_dialled:
            return
        with self.login():
            if (link := self._machine.state).ending:
                return
            if link.phase is Phase.LOST and not link.hub_ending:
                time.sleep(_END_REASON_S)
            try:
                self.look_for_ending()
            except TransportError:
                if link.hub_ending:
                    self._note_ending(link.hub_ending, "")

    def look_for_ending(self) -> None:
        """Call with the login held."""
        with self.job.site.shell.reading_ahead(self.job.state, self.job.progress):
            state, progress = self.job.state(), self.job.progress()
        reason = self._machine.state.hub_ending or progress.reason
        if state.phase is base.Phase.ENDED or progress.ended or reason:
            ending = how_it_ended(self.job, state, reason)
            self.job.forget()
            self._note_ending(*ending)
        elif state.phase is base.Phase.RUNNING:
            self.note_state(state)
            if progress.ready and (failed := self.job.failed_first_node(state)):
                self.job.end()
                self._note_ending(f"a node failed ({failed})", "")

    def _note_ending(self, cause: str, log: str) -> None:
        """The login stays, since reading the output would otherwise cost another."""
        way_on = "where %spmd_keep makes training state outlast the job"
        if self._can_resume:
            way_on = "and then %spmd_resume for the last snapshot"
        self._machine.note(
            LinkEvent.JOB_ENDED,
            f"{self.job.title} has ended{cause and ': '}{cause}. Its variables are gone; run "
            f"%allocate for new ranks, {way_on}. Until then, %spmd_output still shows its cells' "
            f"output.{log}",
        )
        self._on_ended()

    def wait_for_end_reason(self) -> None:
        """SLURM signals each process by itself, so ranks may die before the hub has heard why."""
        deadline = time.monotonic() + _END_REASON_S * self.job.record.has_slurm
        while not self._machine.state.hub_ending and time.monotonic() < deadline:
            time.sleep(_WAKE_S)

    def missed(self, task: int, position: int) -> Iterator[Event]:
        """The rest of a task's events, if the link was lost because the job has ended."""
        with interrupts_raise(), contextlib.suppress(SpmdError):
            self.check_alive()
            if self._machine.state.phase is Phase.ENDED:
                yield from read_journal.events_of_tasks(self.job, [task], position)
