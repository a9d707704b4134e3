"""Keeping a connection to a job's hub, and explaining why when there can be none."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from ...jobs.end_reason import how_it_ended
from ...jobs.job import Job
from ...protocol import messages, records
from ...protocol.errors import Interrupted, SpmdError
from ...schedulers.base import JobState, Phase
from ...transport.base import TransportError
from .direct import DirectConnector
from .keeper import Keeper
from .release import ask_hub_to_end
from .requests import HubConnection, LinkLost
from .routes import Routes
from .time_limit import TimeLimit

_FRESH_STATE_S = 2.0
_LAST_WORD_S = 1.0  # for the nodes to write down why the hub went, if it did


class JobLink:
    def __init__(self, job: Job, in_control: bool = True) -> None:
        """One that is not `in_control` can watch and debug beside the notebook that is."""
        self.job = job
        self._greeting = messages.Attach() if in_control else messages.GetShape()
        self.ended: str | None = None  # a sentence that says how
        self.released = False  # whether the user asked for that
        self.nodes: tuple[messages.NodeInfo, ...] = ()
        self.procs = job.record.procs
        self.is_attended = False  # whether a notebook was in control when it was last asked
        self._shape_is_stale = False
        self.state = JobState(Phase.UNKNOWN)
        self.limit = TimeLimit()
        self.routes = Routes(job)
        self.connector = DirectConnector(self.routes, job.record.local)
        self.is_releasing = False
        self._connection: HubConnection | None = None
        self._lock = threading.RLock()  # over the login, and never held while waiting for the hub

    @property
    def time_left(self) -> float | None:
        return self.limit.left

    @property
    def last_connection(self) -> HubConnection | None:
        """Lost or not. For onlookers, who must neither log in again nor wait for one who does."""
        return self._connection

    @contextlib.contextmanager
    def connected(self) -> Iterator[HubConnection]:
        """The connection, once it works. It is made anew if it could not be resumed."""
        try:
            connection = self._connect()
            with self._keeper.attended():
                if self._shape_is_stale:
                    self._note_shape(connection.call(messages.GetShape(), messages.Attached))
                yield connection
        except LinkLost:
            self.check_alive()
            if self.ended:
                raise SpmdError(self.ended) from None
            raise TransportError(
                f"The connection was lost. {self.job.title} keeps its variables, and a cell "
                "that was running carries on. Run %spmd_status to reconnect."
            ) from None

    @contextlib.contextmanager
    def unless_ended(self) -> Iterator[None]:
        """Leaves the block quietly if the job turns out to have ended by itself."""
        try:
            yield
        except SpmdError:
            if self.released or not self.ended:
                raise

    def _connect(self) -> HubConnection:
        if self._connection and not self._connection.lost and not self.ended:
            return self._connection
        with self._lock, contextlib.closing(self.job.site.shell):
            if self._connection:
                self.check_alive()
            if self.ended:
                raise SpmdError(self.ended)
            if not self._connection or self._connection.lost:
                connection = self._attach()
                self._keeper, self._connection = Keeper(self, connection), connection
            return self._connection

    def _attach(self) -> HubConnection:
        job = self.job
        with job.site.shell.reading_ahead(job.state, job.progress, job.credentials):
            self._note_state(job.state())
            credentials = job.credentials() if job.progress().ready else None
        if not credentials:
            self.check_alive()
            raise SpmdError(
                self.ended or f"{job.title} has not started yet. Run %allocate to wait for it."
            )
        self._hub, key = credentials
        if (theirs := self._hub.protocol) != records.PROTOCOL_VERSION:
            newer = theirs > records.PROTOCOL_VERSION
            raise SpmdError(
                f"{job.title} was started by {'a newer' if newer else 'an older'} jupyter_spmd, "
                "which this one cannot talk to. To keep its variables, "
                f"{'upgrade jupyter_spmd here' if newer else 'use that version'}. "
                "Otherwise, %deallocate and %allocate again."
            )
        connection = HubConnection(self.routes.address_of(self._hub), key)
        try:
            self._note_shape(connection.call(self._greeting, messages.Attached))
        except BaseException:
            connection.close()
            raise
        return connection

    def redial(self) -> None:
        """One try at resuming the connection, unless it turns out that the job has ended."""
        with self._lock, contextlib.closing(self.job.site.shell):
            connection = self._connection
            if connection and not (connection.lost or connection.line.is_dialled):
                self._look_for_ending()
                if not (self.ended or self.is_suspended):
                    connection.line.dial(self.routes.address_of(self._hub))

    @property
    def is_suspended(self) -> bool:
        return self.state.name in ("SUSPENDED", "STOPPED")

    def refresh_state(self) -> None:
        """The time limit may have been changed. A slow controller holds nobody up."""
        if not (self.job.record.local or self.limit.is_fresh):
            asking = threading.Thread(target=self.ask_state, name="spmd-state", daemon=True)
            asking.start()
            asking.join(_FRESH_STATE_S)

    def ask_state(self) -> None:
        """If it can be had. Where a site allows one session, the relay may hold that."""
        with self._lock, contextlib.closing(self.job.site.shell), contextlib.suppress(SpmdError):
            if not self.ended and (state := self.job.state()).phase is Phase.RUNNING:
                self._note_state(state)

    def _note_state(self, state: JobState) -> None:
        self.state = state
        self.limit.note(state)

    def take_control(self) -> None:
        earlier = self._connection
        with self.connected() as connection:
            if connection is earlier or not isinstance(self._greeting, messages.Attach):
                self._note_shape(connection.call(messages.Attach(), messages.Attached))

    def restart(self, request: messages.Restart) -> None:
        with self.connected() as connection:
            self._shape_is_stale = True  # after a failure or an interrupt too, it may be new
            try:
                # The hub gives up by itself, and says why.
                timeout = 3 * self.job.record.start_timeout
                self._note_shape(connection.call(request, messages.Attached, timeout))
            except Interrupted:  # the link is down, and the connection has said what became of it
                raise
            except (KeyboardInterrupt, SpmdError) as error:
                self._note_shape(connection.call(messages.GetShape(), messages.Attached))
                if isinstance(error, SpmdError):
                    raise
                raise Interrupted("The restart carries on by itself.") from None

    def _note_shape(self, attached: messages.Attached) -> None:
        self.nodes, self.procs = attached.nodes, attached.procs
        self.is_attended = attached.attended
        self._shape_is_stale = False

    @property
    def world_size(self) -> int:
        return (len(self.nodes) or self.job.record.nodes) * self.procs

    def check_alive(self) -> None:
        """Set `ended` if the job has. Not being able to tell leaves it held."""
        connection = self._connection
        if self.is_releasing or (connection and connection.line.is_dialled):
            return
        with self._lock, contextlib.closing(self.job.site.shell):
            if self.ended:
                return
            said = connection.ending if connection else None
            if connection and connection.lost and not said:
                time.sleep(_LAST_WORD_S)
            try:
                self._look_for_ending()
            except TransportError:
                if said:
                    self._note_ending(said, "")

    def _look_for_ending(self) -> None:
        with self.job.site.shell.reading_ahead(self.job.state, self.job.progress):
            state, progress = self.job.state(), self.job.progress()
        reason = (self._connection and self._connection.ending) or progress.reason
        if state.phase is Phase.ENDED or progress.ended or reason:
            ending = how_it_ended(self.job, state, reason)
            self.job.forget()
            self._note_ending(*ending)
        elif state.phase is Phase.RUNNING:
            self._note_state(state)

    def _note_ending(self, cause: str, log: str) -> None:
        """The login stays, since reading the output would otherwise cost another."""
        self.ended = (
            f"{self.job.title} has ended{cause and ': '}{cause}. Its variables are gone; run "
            f"%allocate for new ranks. Until then, %spmd_output still shows its cells' output.{log}"
        )
        if self._connection:
            self._connection.close()

    def release(self) -> None:
        if self.ended:
            self.job.site.close()
            return
        self.is_releasing, connection = True, self._connection
        try:
            orderly = bool(
                connection and ask_hub_to_end(connection, self.job.title, self._dial_anew)
            )
            self._end_job(orderly)
        except TransportError as error:
            raise SpmdError(f"{self.job.title} was not released. {error}") from error
        finally:
            self.is_releasing = False

    def _dial_anew(self) -> bool:
        """False if the hub is out of reach. Raises `TransportError` if the whole cluster is."""
        assert self._connection
        with self._lock, contextlib.closing(self.job.site.shell):
            self._connection.line.hang_up()
            if self.job.state().phase is Phase.ENDED:
                return False
            try:
                self._connection.line.dial(self.routes.address_of(self._hub))
            except TransportError:
                return False
            return True

    def _end_job(self, hub_is_ending_it: bool) -> None:
        with self._lock, contextlib.closing(self.job.site):
            if self._connection:
                self._connection.line.hang_up()  # the relay may hold the site's one session
            try:
                self.job.end(hub_is_ending_it)
            except TransportError:
                if not hub_is_ending_it:
                    raise
            self.released = True
            self.ended = f"{self.job.title} was released. Run %allocate for new ranks."
            if self._connection:
                self._connection.close()

    def detach(self) -> None:
        if self._connection:
            self._connection.close()
        self.job.site.close()
