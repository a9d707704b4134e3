"""Keeping a connection to a job's hub, and explaining why when there can be none."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from ..protocol import messages
from ..protocol.errors import Interrupted, SpmdError
from ..protocol.records import JOURNAL, HubAddress
from ..schedulers.base import JobState, Phase
from ..schedulers.job import Job
from ..transport.base import TransportError
from .connection import HubConnection, LinkLost

_RELEASE_TIMEOUT_S = 30
_LAST_WORD_S = 1.0  # for the nodes to write down why the hub went, if it did


class Attachment:
    def __init__(self, job: Job, in_control: bool = True) -> None:
        """One that is not `in_control` can watch and debug beside the notebook that is."""
        self.job = job
        self._greeting = messages.Attach() if in_control else messages.GetShape()
        self.ended: str | None = None  # a sentence that says how
        self.released = False  # whether the user asked for that
        self.nodes: tuple[messages.NodeInfo, ...] = ()
        self.procs = job.record.procs
        self._revision = 0
        self.state = JobState(Phase.UNKNOWN)
        self.deadline: float | None = None  # the end of the time limit, by `time.time()`
        self._connection: HubConnection | None = None
        self._lock = threading.RLock()

    @property
    def time_left(self) -> float | None:
        """Counted here, so that showing it asks nothing of SLURM."""
        return None if self.deadline is None else max(0.0, self.deadline - time.time())

    @property
    def last_connection(self) -> HubConnection | None:
        """Lost or not. For onlookers, who must neither log in again nor wait for one who does."""
        return self._connection

    @contextlib.contextmanager
    def connected(self) -> Iterator[HubConnection]:
        """The connection, made again if it has dropped since its last use."""
        try:
            yield self._connect()
        except LinkLost:
            self.check_alive()
            raise SpmdError(
                self.ended
                or f"The connection was lost. {self.job.title} keeps its variables, and a cell "
                "that was running carries on. Run %spmd_status to reconnect."
            ) from None

    def _connect(self) -> HubConnection:
        with self._lock:
            if self._connection and not self._connection.lost:
                return self._connection
            if self._connection:
                self.check_alive()
            if self.ended:
                raise SpmdError(self.ended)
            with contextlib.closing(self.job.site.shell):
                self._connection = self._attach()
            return self._connection

    def _attach(self) -> HubConnection:
        job, self.state = self.job, self.job.state()
        self.deadline = None if self.state.left is None else time.time() + self.state.left
        if not (job.progress().ready and (credentials := job.credentials())):
            self.check_alive()
            raise SpmdError(
                self.ended or f"{job.title} has not started yet. Run %allocate to wait for it."
            )
        hub, key = credentials
        if hub.protocol != messages.PROTOCOL_VERSION:
            raise SpmdError(
                f"{job.title} was started by another version of jupyter_spmd. "
                "Use that version, or %deallocate and %allocate again."
            )
        self._revision = hub.revision
        connection = HubConnection(self._route(hub), key)
        try:
            self._note_shape(connection.call(self._greeting, messages.Attached))
        except BaseException:
            connection.close()
            raise
        return connection

    def _route(self, hub: HubAddress) -> tuple[str, int]:
        problems = []
        for host in hub.hosts:
            try:
                return self.job.site.shell.transport.route(host, hub.port)
            except TransportError as error:
                problems.append(str(error))
        raise SpmdError(
            f"{self.job.title} runs, but its first node cannot be reached ({'; '.join(problems)}). "
            "The login node has to allow TCP forwarding to the nodes; "
            "if it does not, run Jupyter there."
        )

    def require(self, revision: int, feature: str) -> None:
        """Call while connected, before sending what an older hub would not know."""
        if self._revision < revision:
            raise SpmdError(
                f"{self.job.title} was started by an older jupyter_spmd, which has no {feature}. "
                "All else works on. To use it, %deallocate and %allocate again."
            )

    def take_control(self) -> None:
        with self.connected() as connection:
            self._note_shape(connection.call(messages.Attach(), messages.Attached))

    def restart(self, request: messages.Restart) -> None:
        with self.connected() as connection:
            try:
                # The hub gives up by itself, and says why.
                connection.call(request, messages.Attached, 3 * self.job.record.start_timeout)
            except KeyboardInterrupt:
                raise Interrupted("The restart carries on by itself.") from None
            finally:  # after a failure or an interrupt too, the shape may be the new one
                self._note_shape(connection.call(messages.GetShape(), messages.Attached))

    def _note_shape(self, attached: messages.Attached) -> None:
        self.nodes, self.procs = attached.nodes, attached.procs

    @property
    def world_size(self) -> int:
        return (len(self.nodes) or self.job.record.nodes) * self.procs

    def check_alive(self) -> None:
        """Set `ended` if the job has. Not being able to tell leaves it held."""
        with self._lock:
            if self.ended or (self._connection and not self._connection.lost):
                return
            said = self._connection.ending if self._connection else None
            self.job.site.close()  # a login that has slept can look alive
            with contextlib.closing(self.job.site.shell), contextlib.suppress(TransportError):
                if self._connection and not said:
                    time.sleep(_LAST_WORD_S)
                state, progress = self.job.state(), self.job.progress()
                reason = said or progress.reason
                if state.phase is Phase.ENDED or progress.ended or reason:
                    self._note_ending(state, reason)

    def _note_ending(self, state: JobState, reason: str) -> None:
        by_slurm = state.phase is Phase.ENDED and state.name not in ("", "COMPLETING", "COMPLETED")
        how = f": SLURM says {state.name}" if by_slurm else f": {reason}" if reason else ""
        self.ended = (
            f"{self.job.title} has ended{how}. Its variables are gone; run %allocate for new ranks."
            f" Its output is in {self.job.folder}/{JOURNAL}.{self.job.log_tail()}"
        )
        self.job.forget()
        self.job.site.close()

    def release(self) -> None:
        with self._lock:
            if self.ended:
                return
            connection, orderly = self._connection, False
            if connection:
                with contextlib.suppress(LinkLost), connection.exchange() as exchange:
                    exchange.send(messages.Release())
                    # The hub answers by ending, or refuses if another notebook is in control.
                    exchange.wait(_RELEASE_TIMEOUT_S)
                orderly = connection.ending is not None
                connection.close()
            try:
                self.job.end(hub_is_ending_it=orderly)
            except TransportError as error:
                if not orderly:
                    raise SpmdError(f"{self.job.title} was not released. {error}") from error
            finally:
                self.job.site.close()
            self.released = True
            self.ended = f"{self.job.title} was released. Run %allocate for new ranks."

    def detach(self) -> None:
        if self._connection:
            self._connection.close()
        self.job.site.close()
