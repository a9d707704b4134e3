"""The link to one job: attaching to its hub, getting the link back, and releasing the job.

The user's thread attaches, makes requests, shows "reconnecting" and answers a login's questions.
The thread `spmd-link` owns the socket and delivers replies. The thread `spmd-reconnect` dials again
after a drop and checks the time limit, and never prompts.

They share `LinkMachine` and the lock on the login, which is never held while waiting for a reply,
except for the first.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from ...jobs.job import Job
from ...protocol import messages, records
from ...protocol.errors import Interrupted, SpmdError
from ...schedulers import base
from ...transport.base import TransportError
from ..ui.user_interface import UserInterface
from .job_monitor import JobMonitor
from .link_state import LinkEvent, LinkMachine, Phase
from .release import ask_hub_to_end
from .requests import HubConnection, LinkLost
from .routes import Routes
from .waiter import Waiter

_IDLE_TICK_S = 5.0
_SHORTEST_GAP_S = 0.5
_WAKE_S = 0.05


class JobLink:
    """Owns the connection to a job's hub, and the shape of its ranks as last heard."""

    def __init__(self, job: Job, ui: UserInterface, in_control: bool = True) -> None:
        """One that is not `in_control` can watch and debug beside the notebook that is."""
        self.job, self.ui = job, ui
        self._greeting = messages.Attach() if in_control else messages.GetShape()
        self._machine = LinkMachine()
        self.monitor = JobMonitor(job, self._machine, self._close_connection)
        self._waiter = Waiter(self._machine, self.monitor, ui, self._redial)
        self.routes = Routes(job)
        # The latest connection, even if lost, for callers that must not wait for a login.
        self.last_connection: HubConnection | None = None
        self.nodes: tuple[messages.NodeInfo, ...] = ()
        self.procs = job.record.procs
        self.is_attended = False  # whether a notebook was in control when it was last asked
        self.has_setup = False  # whether the hub wants to be told of pushes
        self._shape_is_stale = False

    @property
    def ended(self) -> str | None:
        """A sentence that says how."""
        return self._machine.state.ending

    @property
    def released(self) -> bool:
        return self._machine.state.phase is Phase.RELEASED

    @property
    def is_taken(self) -> bool:
        """Whether another notebook has taken control."""
        return self._machine.state.is_taken

    @contextlib.contextmanager
    def connected(self) -> Iterator[HubConnection]:
        """The connection, once it works. It is made anew if it could not be resumed."""
        try:
            connection = self._connect()
            with self._waiter.attended():
                if self._shape_is_stale:
                    self._note_shape(connection.call(messages.GetShape(), messages.Attached))
                yield connection
        except LinkLost:
            while self._machine.state.is_releasing:  # in the side panel's thread
                time.sleep(_WAKE_S)
            self.monitor.check_alive()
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
            if self._machine.state.phase is not Phase.ENDED:
                raise

    def _connect(self) -> HubConnection:
        if self.last_connection and self._machine.state.is_resumable:
            return self.last_connection
        with self.monitor.login():
            if self._machine.state.phase is Phase.LOST:
                self.monitor.check_alive()
            if self.ended:
                raise SpmdError(self.ended)
            if not (self.last_connection and self._machine.state.is_resumable):
                self._close_connection()  # so that its last news comes before the next one's first
                self.last_connection = connection = self._attach()
                self._machine.note(LinkEvent.ATTACHED)
                threading.Thread(
                    target=self._keep_up, args=[connection], name="spmd-reconnect", daemon=True
                ).start()
            return self.last_connection

    def _attach(self) -> HubConnection:
        job = self.job
        with job.site.shell.reading_ahead(job.state, job.is_ready, job.credentials):
            self.monitor.note_state(job.state())
            credentials = job.credentials() if job.is_ready() else None
        if not credentials:
            self.monitor.check_alive()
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
        route = self.routes.address_of(self._hub)
        connection = HubConnection(route, key, self._machine, self.monitor, self._waiter)
        try:
            self._note_shape(connection.call(self._greeting, messages.Attached))
        except BaseException:
            connection.close()
            raise
        return connection

    def _keep_up(self, connection: HubConnection) -> None:
        machine = self._machine
        while not connection.lost:
            machine.wake.clear()
            if machine.state.phase is Phase.CONNECTED:
                self.monitor.limit.check(self.monitor.ask_state)
            if machine.state.is_dialled:
                machine.wake.wait(_IDLE_TICK_S)
                continue
            if machine.state.phase is not Phase.LOGIN_REFUSED:
                self._redial()
            time.sleep(_SHORTEST_GAP_S)
            if machine.state.is_down:
                machine.wake.wait(machine.state.gap_between_tries(time.monotonic()))
        if connection.ending:
            with contextlib.suppress(SpmdError):  # the next magic will find out
                self.monitor.check_alive()

    def _redial(self) -> None:
        """One try at resuming the connection, unless it turns out that the job has ended."""
        with self.monitor.login():
            try:
                if self._machine.state.is_down:
                    self.monitor.look_for_ending()
                if self._machine.state.is_down and not self.monitor.is_suspended:
                    self._dial()
            except SpmdError as error:
                self._machine.note(LinkEvent.TRY_ENDED, error)
            else:
                self._machine.note(LinkEvent.TRY_ENDED)

    def _dial(self) -> None:
        assert self.last_connection
        self.last_connection.socket.dial(self.routes.address_of(self._hub))

    def take_control(self) -> None:
        earlier = self.last_connection
        with self.connected() as connection:
            if connection is earlier or not isinstance(self._greeting, messages.Attach):
                self._note_shape(connection.call(messages.Attach(), messages.Attached))
                self._machine.note(LinkEvent.CONTROL_REGAINED)

    def restart(self, request: messages.Restart) -> None:
        with self.connected() as connection, self.reshaping(connection):
            # The hub gives up by itself, and says why.
            timeout = 3 * self.job.record.start_timeout
            self._note_shape(connection.call(request, messages.Attached, timeout))

    @contextlib.contextmanager
    def reshaping(self, connection: HubConnection) -> Iterator[None]:
        """For a request that may restart the ranks. After a failure too, their shape may be new."""
        self._shape_is_stale = True
        try:
            yield
        except Interrupted:  # it has been said what became of the request
            raise
        except (KeyboardInterrupt, SpmdError) as error:
            self._note_shape(connection.call(messages.GetShape(), messages.Attached))
            if isinstance(error, SpmdError):
                raise
            raise Interrupted("The restart carries on by itself.") from None
        if self._shape_is_stale:
            self._note_shape(connection.call(messages.GetShape(), messages.Attached))

    def _note_shape(self, attached: messages.Attached) -> None:
        self.nodes, self.procs = attached.nodes, attached.procs
        self.is_attended = attached.attended
        self._shape_is_stale = attached.may_change
        self.has_setup, self.monitor.snapshot = attached.has_setup, attached.snapshot

    @property
    def world_size(self) -> int:
        return (len(self.nodes) or self.job.record.nodes) * self.procs

    def release(self) -> None:
        if self.ended:
            self.job.site.close()
            return
        self._machine.note(LinkEvent.RELEASE_BEGUN)
        try:
            connection = self.last_connection
            self._end_job(
                bool(connection and ask_hub_to_end(connection, self._machine, self._dial_anew))
            )
        except TransportError as error:
            raise SpmdError(f"{self.job.title} was not released. {error}") from error
        except KeyboardInterrupt:
            if self.ended:
                raise Interrupted(self.ended) from None
            raise Interrupted(f"{self.job.title} may still be held. %deallocate again.") from None
        finally:
            self._machine.note(LinkEvent.RELEASE_ENDED)

    def _dial_anew(self) -> bool:
        """False if the hub is out of reach. Raises `TransportError` if the whole cluster is."""
        with self.monitor.login():
            self._hang_up()
            if self.job.state().phase is base.Phase.ENDED or not self._machine.state.is_down:
                return False
            try:
                self._dial()
            except TransportError:
                return False
            return True

    def _end_job(self, hub_is_ending_it: bool) -> None:
        with contextlib.closing(self.job.site), self.monitor.login():
            self._hang_up()  # the relay may hold the site's one session
            try:
                self.job.end(hub_is_ending_it)
            except TransportError:
                if not hub_is_ending_it:
                    raise
            text = f"{self.job.title} was released. Run %allocate for new ranks."
            self._machine.note(LinkEvent.RELEASED, text)
            self._close_connection()

    def _hang_up(self) -> None:
        if self.last_connection:
            self.last_connection.socket.hang_up()

    def _close_connection(self) -> None:
        if self.last_connection:
            self.last_connection.close()

    def detach(self) -> None:
        self._close_connection()
        self.job.site.close()
