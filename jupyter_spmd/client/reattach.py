"""Finding the allocation that a request means, and telling of those that it may have meant."""

from __future__ import annotations

import contextlib
import shlex

from ..jobs import known
from ..jobs.end_reason import how_it_ended
from ..jobs.find import ended_unnoticed, held_jobs, recent_job
from ..jobs.job import Job, owner_tag
from ..jobs.site import Site, uses_slurm
from ..options.compare import differences
from ..options.request import PLACE_OPTIONS, Request
from ..protocol.errors import SpmdError
from ..protocol.records import NewerRecord
from .connection.job_link import JobLink
from .owner import is_anothers, kernel_id, notebook_path, vanished_notebook
from .ui.user_interface import UserInterface


def find(site: Site, request: Request, owner: str | None, ui: UserInterface) -> Job | None:
    """If there is none, it tells the user of jobs that they may have meant."""
    if request.job:
        if found := held_jobs(site, with_id=request.job):
            return found[0]
        known.forget_all(lambda job: job.line == _line(str(request.job), request))
    if not owner:
        return None
    kernel, owned = kernel_id(), held_jobs(site, owner)
    ours = [job for job in owned if request.name or not is_anothers(job.record)]
    if ours:
        return max(ours, key=lambda job: job.record.kernel == kernel)
    strays = [] if request.name or request.job else _strays(site, kernel)
    if renamed := [job for job in strays if job.record.kernel == kernel]:
        return renamed[0]
    for job in owned:
        ui.tell(
            f"{job.title} belongs to another notebook that had this name, and is left alone. "
            f"To take it over, %deallocate and then {line_for(job, request)}."
        )
    for job in strays:
        if job.record.options == request.fingerprint() and job.record.owner != owner:
            ui.tell(
                f"{job.title} is still held for {vanished_notebook(job.record)}, which is gone. "
                f"If that was this notebook, %deallocate and then {line_for(job, request)}."
            )
    if not owned:
        if last := ended_unnoticed(site, owner):
            ui.tell(_describe_ending(last, request))
            last.forget()
        _tell_of_lost_jobs(site, uses_slurm(site, request), owner, ui)
    return None


def _strays(site: Site, kernel: str) -> list[Job]:
    try:
        return held_jobs(site, only=lambda it: it.kernel == kernel or vanished_notebook(it))
    except NewerRecord:  # of some other notebook
        return []


def _tell_of_lost_jobs(site: Site, is_slurm: bool, owner: str, ui: UserInterface) -> None:
    """The owner's jobs that the scheduler knows, when the state folder has none."""
    for job in site.scheduler(is_slurm).jobs_named(f"{owner_tag(owner)}-"):
        if recent_job(site, job):  # it is only slow to end
            continue
        title = f"the local allocation {job}" if site.local else f"job {job} on {site.name}"
        ending = f"`scancel {job}` ends it." if is_slurm else "It ends by itself once it is idle."
        ui.tell(
            f"Warning: {title} is still running for this notebook, but "
            f"{site.state_dir} has no record of it, so it cannot be re-attached. If its state_dir= "
            f"was another, pass that. {ending}"
        )


def line_for(job: Job, request: Request) -> str:
    return f"run `{_line(job.id, request)}`"


def _line(job: str, request: Request) -> str:
    words = " ".join(["%allocate", f"job={job}", *_place_of(request)])
    return words.replace("{", "{{").replace("}", "}}")


def remember(job: Job, request: Request) -> None:
    """So that the side panel can name it, and return to it, once this kernel has gone."""
    if job.id:
        line = _line(job.id, request)
        known.note(known.KnownJob(job.record, job.title, line, notebook_path(), kernel_id()))


def _place_of(request: Request) -> list[str]:
    given = (name for name in (*PLACE_OPTIONS, "hosts", "profile") if request.typed.get(name))
    return [f"{name}={shlex.quote(request.typed[name])}" for name in given]


def _describe_ending(job: Job, request: Request) -> str:
    cause, _ = how_it_ended(job, job.state(), job.progress().reason)
    places = (word.partition("=") for word in _place_of(request))
    flags = "".join(f" --{name.replace('_', '-')}={value}" for name, _, value in places)
    return (
        f"{job.title} has ended since it was last used{cause and ': '}{cause}. These will be new "
        f"ranks. `jupyter spmd output {job.id}{flags}` shows its last cell."
    )


def check_not_anothers(job: Job, request: Request, ui: UserInterface) -> None:
    """Or the advice to %deallocate would end ranks that another notebook is working with."""
    if not ((changes := differences(job.record, request, request)) and job.is_ready()):
        return
    onlooker = JobLink(job, ui, in_control=False)
    with contextlib.suppress(SpmdError), onlooker.connected() as connection:
        connection.close()
    if onlooker.is_attended:
        raise SpmdError(
            f"{job.title} is in use by another notebook, and this request differs: "
            f"{'; '.join(changes)}. Nothing was changed. For ranks of your own, use another name= "
            f"or job=. To take these over, {line_for(job, request)}."
        )
