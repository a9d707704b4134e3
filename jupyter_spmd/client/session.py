"""Getting an allocation, and knowing which one is held."""

from __future__ import annotations

import atexit
import contextlib
import enum
import os
import secrets
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from ..jobs import known
from ..jobs.find import held_jobs
from ..jobs.further_hosts import further_hosts
from ..jobs.job import Job, describe_plan, plan_job
from ..jobs.site import Site, open_site
from ..jobs.wait_for_start import wait_until_ready
from ..options.compare import differences, profile_edits
from ..options.profiles import with_profile
from ..options.request import Request
from ..options.sbatch_script import adopt
from ..protocol.errors import Code, Interrupted, SpmdError
from ..transport.base import TransportError
from . import reattach
from .allocation import Allocation
from .connection.job_link import JobLink
from .owner import as_ours, lasting_owner
from .status import banner
from .ui.interrupts import interruptible
from .ui.user_interface import UserInterface

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    nodes: int
    gpus: int | str
    procs: int
    host: str
    hosts: str | Sequence[str]
    scheduler: str
    from_: str | os.PathLike[str]
    ssh_config: str | os.PathLike[str]
    ssh: str
    time: str
    partition: str
    account: str
    qos: str
    constraint: str
    cpus: int
    mem: str
    sbatch: str
    srun: str
    python: str | os.PathLike[str]
    cwd: str | os.PathLike[str]
    setup: str
    env: Mapping[str, str]
    state_dir: str | os.PathLike[str]
    container: str | os.PathLike[str]
    mounts: str
    wrap: str
    profile: str
    job: int | str
    name: str
    linger: str


@dataclass(frozen=True)
class _Held:
    allocation: Allocation
    link: JobLink
    request: Request


_FURTHER_TRIES = 2
_WHAT_WRAP_MUST_DO = (
    "Check wrap=. It has to run the words after it as a command, and to share the node's network."
)


class Holding(enum.Enum):
    NOTHING = "nothing"  # yet, or since the user gave it back
    RANKS = "ranks"
    ENDED = "ended"  # without the user's asking


class Session:
    """Owns the allocation that is held, the logins for batch jobs, and the way to the user.

    The user's thread calls it. The side panel's threads read `link` and `awaited`.
    """

    def __init__(self) -> None:
        self.ui = UserInterface()
        self.batch_sites: dict[tuple[object, ...], Site] = {}  # by the options that name a place
        self.impatient_until = 0.0  # until then, a completion hardly waits for a silent hub
        self.awaited: Job | None = None  # while it is queued or starting
        self._held: _Held | None = None
        self._is_given_up = False  # the user has run %deallocate since it ended by itself

    @property
    def holding(self) -> Holding:
        if not self.link or self.link.released or self._is_given_up:
            return Holding.NOTHING
        return Holding.ENDED if self.link.ended else Holding.RANKS

    def current(self) -> Allocation:
        if self._held is None or self._held.link.ended:
            raise SpmdError(
                (self._held and self._held.link.ended)
                or "There are no ranks yet. Run %allocate first, for example `%allocate gpus=4`. "
                "After a kernel restart, the same %allocate line re-attaches."
            )
        return self._held.allocation

    def latest(self) -> Allocation:
        """Also one that has ended by itself, whose output can still be read."""
        return (
            self._held.allocation if self._held and not self._held.link.released else self.current()
        )

    @property
    def link(self) -> JobLink | None:
        """That of the current allocation, or of the last one if it has ended."""
        return self._held.link if self._held else None

    @property
    def request(self) -> Request | None:
        """What the latest allocation on a cluster was asked for with, also once it has ended."""
        return self._held.request if self._held and self._held.link.job.record.has_slurm else None

    def release(self) -> str:
        """Returns what happened, as a sentence."""
        if self._held is None or self._held.link.ended:
            if self._held:
                self._held.link.detach()
                self._is_given_up = True
            return (
                "Nothing is held by this kernel. To end an allocation from before a restart, run "
                "its %allocate line first, or use `jupyter spmd list` and `jupyter spmd cancel`."
            )
        self._held.allocation.release()
        job = self._held.link.job
        return f"{job.title} was released.{' The job itself goes on.' if job.record.step else ''}"

    def dry_run(self, request: Request) -> str:
        request = with_profile(request, self.ui.tell)
        with naming_the_profile(request), contextlib.closing(open_site(request, self.ui)) as site:
            if request.job and (found := held_jobs(site, with_id=request.job)):
                return f"{found[0].title} has ranks already, so this would re-attach to them."
            return describe_plan(*plan_job(site, request, "dry run"))

    def allocate(self, request: Request) -> Allocation:
        request = with_profile(request, self.ui.tell)
        if self._held:
            self._held.link.monitor.check_alive()
        text = ""
        try:
            with naming_the_profile(request):
                if self._held and not self._held.link.ended:
                    held, reattached = self._reattach(self._held, request)
                else:
                    held, reattached = self._acquire(request)
            status = held.allocation._status(grouped=True) if reattached else None
            edits = profile_edits(held.link.job.record, request)
            text = banner(held.link, status, edits)
        finally:
            self.ui.frontend.progress(text, final=True)
        return held.allocation

    def _acquire(self, request: Request) -> tuple[_Held, bool]:
        owner = lasting_owner(request.name)
        if request.host and request.host.lower() != "local":
            self.ui.frontend.progress(f"Connecting to {request.host}…")
        with contextlib.ExitStack() as on_failure:
            site = on_failure.enter_context(contextlib.closing(open_site(request, self.ui)))
            if found := reattach.find(site, request, owner, self.ui):
                reattach.check_not_anothers(found, request, self.ui)
                if found.record.owner == owner and found.record != as_ours(found.record):
                    found.rewrite(as_ours(found.record))
                on_failure.pop_all()
                # Held before it is compared, so that %deallocate can end one that is not wanted.
                return self._reattach(self._hold(found, request), request)
            job, plan = plan_job(site, request, owner or f"process {uuid.uuid4().hex}")
            job.record = as_ours(job.record)
            # Further hosts are started from here, so a later %allocate could not carry that on.
            can_be_found = owner is not None and len(request.hosts) < 2
            with (
                further_hosts(job, plan) as others,
                self._ended_on_failure(job, None, can_be_found),
            ):
                job.submit(plan, key := secrets.token_hex(32))
                others.submit(key)
                self._wait_for(job, request, others.look)
            on_failure.pop_all()
        held = self._hold(job, request)
        if owner is None:  # nothing could ever re-attach to it
            at_exit(held.allocation.release)
        with self._ended_on_failure(job, held.link):
            self._take_control(held.link)
        return held, False

    def _wait_for(
        self, job: Job, request: Request, look: Callable[[], None] = lambda: None
    ) -> None:
        reattach.remember(job, request)
        self.awaited = job
        try:
            wait_until_ready(job, self.ui.frontend.progress, look)
        finally:
            self.awaited = None

    def _take_control(self, link: JobLink) -> None:
        """There is no link yet that could be resumed, so a drop means starting over."""
        for _ in range(_FURTHER_TRIES):
            try:
                return link.take_control()
            except TransportError:
                wait_until_ready(link.job, self.ui.frontend.progress)  # which outwaits a cut
        return link.take_control()

    def _reattach(self, held: _Held, request: Request) -> tuple[_Held, bool]:
        job = held.link.job
        _check_same(held, request)
        if started := bool(held.link.nodes) or job.is_ready():
            self._take_control(held.link)
            reattach.remember(job, held.request)
            known.note_deadline(job.record, held.link.monitor.limit.deadline)
        else:
            with self._ended_on_failure(job, held.link):
                self._wait_for(job, held.request)
                self._take_control(held.link)
        return held, started

    def _hold(self, job: Job, request: Request) -> _Held:
        if self._held:  # it has ended, and kept its login for the sake of its output
            self._held.link.detach()
        link, self._is_given_up = JobLink(job, self.ui), False
        self._held = _Held(Allocation(link), link, request)
        return self._held

    @contextlib.contextmanager
    def _ended_on_failure(
        self, job: Job, link: JobLink | None = None, can_be_found: bool = True
    ) -> Iterator[None]:
        """A job that nobody is waiting for any more must not stay in the queue."""
        try:
            yield
        except BaseException as error:
            if can_be_found and job.id:
                keeps = f"{job.title} is still held. Run the same %allocate again to carry on."
                if isinstance(error, TransportError):
                    raise SpmdError(f"{error}\n{keeps}") from error
                if isinstance(error, KeyboardInterrupt) and self.ui.frontend.is_restarting():
                    raise Interrupted(keeps) from None
            try:
                link.release() if link else job.end()
            except (SpmdError, KeyboardInterrupt) as failure:
                if job.record.job:
                    # scancel with a job's id would end all of a job that is the user's own.
                    is_ours_to_end = job.record.step or not job.record.has_slurm
                    advice = f"`jupyter spmd cancel {job.id}`" if is_ours_to_end else ""
                    raise SpmdError(
                        f"{error}\n{job.title} could not be cancelled: {failure}\n"
                        f"Run {advice or f'`scancel {job.id}` on the cluster'}.".lstrip()
                    ) from error
            if isinstance(error, KeyboardInterrupt):
                raise Interrupted(f"{job.title if job.id else 'The job'} was cancelled.") from None
            raise


default = Session()  # of the magics and the functions below


@interruptible
def allocate(**options: Unpack[Options]) -> Allocation:
    """Get nodes and start the ranks, or re-attach to them. The options are those of `%allocate`.

    A process holds one allocation at a time, which `current()` returns and the magics use.
    """
    request = adopt.read_request(options, default.ui.tell)
    if request.dry_run:
        raise SpmdError("dry_run is an option of the %allocate magic only.")
    return default.allocate(request)


def current() -> Allocation:
    """The allocation that the magics use. Raises `SpmdError` if there is none."""
    return default.current()


@contextlib.contextmanager
def naming_the_profile(request: Request) -> Iterator[None]:
    """The cause of a failure may be in a file that the user has not looked at for months."""
    try:
        yield
    except SpmdError as error:
        if request.wrap and error.code is Code.NO_START:
            error.args = (f"{error}\n{_WHAT_WRAP_MUST_DO}",)
        if request.origin:
            error.args = (f"{error}\nThis request uses the profile {request.origin}.",)
        raise


def _check_same(held: _Held, request: Request) -> None:
    job = held.link.job
    if changes := differences(job.record, held.request, request):
        keep = f" To carry on with it, {reattach.line_for(job, held.request)}." if job.id else ""
        raise SpmdError(
            f"{job.title} is still held, and this request differs: {'; '.join(changes)}. "
            f"Nothing was changed. To replace it, run %deallocate first.{keep}"
        )


def at_exit(action: Callable[[], object]) -> None:
    """Of this process, and not of a child that it forks."""
    pid = os.getpid()
    atexit.register(lambda: os.getpid() == pid and action())
