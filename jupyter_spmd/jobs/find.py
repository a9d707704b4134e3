"""Finding allocations, held or ended, by their records in the state folder."""

from __future__ import annotations

from collections.abc import Callable

from ..options.compare import NAMED, is_job
from ..protocol import records
from ..protocol.messages import RELEASED
from ..protocol.records import Record
from ..schedulers.base import Phase
from ..transport.remote_files import read_files
from .job import Job, owner_tag
from .site import Site

_NEWEST_SEARCHED = 200


def held_jobs(
    site: Site,
    owner: str | None = None,
    with_id: str | None = None,
    only: Callable[[Record], object] = bool,
) -> list[Job]:
    """Jobs that are queued or running. Clears away the secrets of any that ended unnoticed."""
    tag = f"{owner_tag(owner)}-" if owner else ""
    listing = f"ls {tag}*/{records.SECRETS} 2>/dev/null | sed s/{records.SECRETS}/{records.RECORD}/"
    held = []
    for job in _jobs(site, listing):
        if (with_id and not is_job(job.record, with_id)) or not only(job.record):
            continue
        with site.shell.reading_ahead(job.state, job.is_ready):
            state, _ = job.state(), job.is_ready()
        if state.phase is not Phase.ENDED:
            if owner and state.job and not job.record.job:  # sbatch's answer was lost
                job.note_id(state.job)
            held.append(job)
        elif owner:  # another owner's may be just about to be submitted
            job.forget(user_knows=False)
    return held


def ended_unnoticed(site: Site, owner: str) -> Job | None:
    """The last job of an owner that holds none, if it had ranks and nobody saw it end."""
    for job in _jobs(site, _newest(f"{owner_tag(owner)}-*", 1)):
        files = read_files(
            site.shell, job.folder, f"{records.READY} {records.TOLD} {records.REASON}"
        )
        known = records.TOLD in files or files.get(records.REASON) == RELEASED
        if records.READY in files and not known:
            return job
    return None


def recent_job(site: Site, wanted: str | None) -> Job | None:
    """The newest that has this id or name, whether it has ended or not."""
    jobs = _jobs(site, _newest("*", _NEWEST_SEARCHED))
    return next((job for job in jobs if is_called(job, wanted)), None)


def is_called(job: Job, wanted: str | None) -> bool:
    return wanted is None or is_job(job.record, wanted) or job.record.owner == NAMED + wanted


def _newest(folders: str, count: int) -> str:
    return f"ls -t {folders}/{records.RECORD} 2>/dev/null | head -n {count}"


def _jobs(site: Site, listing: str) -> list[Job]:
    """Of this site, from a command that lists their records."""
    texts = read_files(site.shell, f"{site.state_dir}/allocations", f"$({listing})").values()
    loaded = (records.load(Record, text) for text in texts)
    return [Job(site, record) for record in loaded if site.has(record)]
