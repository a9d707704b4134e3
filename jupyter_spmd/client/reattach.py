"""Finding the allocation that a request means, and telling of those that it may have meant."""

from __future__ import annotations

import contextlib
import shlex

from ..jobs.end_reason import how_it_ended
from ..jobs.find import held_jobs
from ..jobs.job import Job, owner_tag
from ..jobs.site import Site
from ..options.compare import differences
from ..options.request import PLACE_OPTIONS, Request
from ..protocol.errors import SpmdError
from ..protocol.records import NewerRecord
from .connection.job_link import JobLink
from .owner import kernel_id, vanished_notebook
from .ui.user_interface import UserInterface


def find(site: Site, request: Request, owner: str | None, ui: UserInterface) -> Job | None:
    found = held_jobs(site, with_id=request.job) if request.job else []
    found = found or (held_jobs(site, owner) if owner else [])
    if found or not owner or request.name or request.job:
        return next(iter(found), None)
    kernel = kernel_id()
    try:
        strays = held_jobs(site, only=lambda it: it.kernel == kernel or vanished_notebook(it))
    except NewerRecord:  # of some other notebook
        return None
    if renamed := [job for job in strays if job.record.kernel == kernel]:
        return renamed[0]
    for job in strays:
        if job.record.options == request.fingerprint():
            ui.tell(
                f"{job.title} is still held for {vanished_notebook(job.record)}, which is gone. "
                f"If that was this notebook, %deallocate and then {line_for(job, request)}."
            )
    return None


def tell_of_lost_jobs(site: Site, owner: str, ui: UserInterface) -> None:
    """The owner's jobs that the scheduler knows, when the state folder has none."""
    for job in site.scheduler.jobs_named(f"{owner_tag(owner)}-"):
        title = f"the local allocation {job}" if site.local else f"job {job} on {site.name}"
        ending = "It ends by itself once it is idle." if site.local else f"`scancel {job}` ends it."
        ui.tell(
            f"Warning: {title} is still running for this notebook, but "
            f"{site.state_dir} has no record of it, so it cannot be re-attached. If its state_dir= "
            f"was another, pass that. {ending}"
        )


def line_for(job: Job, request: Request) -> str:
    return f"run `{' '.join(['%allocate', f'job={job.id}', *_place_of(request)])}`"


def _place_of(request: Request) -> list[str]:
    given = (name for name in (*PLACE_OPTIONS, "profile") if request.typed.get(name))
    return [f"{name}={shlex.quote(request.typed[name])}" for name in given]


def describe_ending(job: Job, request: Request) -> str:
    cause, _ = how_it_ended(job, job.state(), job.progress().reason)
    places = (word.partition("=") for word in _place_of(request))
    flags = "".join(f" --{name.replace('_', '-')}={value}" for name, _, value in places)
    return (
        f"{job.title} has ended since it was last used{cause and ': '}{cause}. These will be new "
        f"ranks. `jupyter spmd output {job.id}{flags}` shows its last cell."
    )


def check_not_anothers(job: Job, request: Request, ui: UserInterface) -> None:
    """Or the advice to %deallocate would end ranks that another notebook is working with."""
    if not ((changes := differences(job.record, request, request)) and job.progress().ready):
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
