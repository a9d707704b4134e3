"""One allocation's job and folder: submitting it, reading its reports, and ending it."""

from __future__ import annotations

import hashlib
import math
import os
import secrets
import shlex
import sys
from dataclasses import dataclass, replace
from functools import partial
from shlex import quote

from ..options import values
from ..options.request import Request
from ..protocol import records
from ..protocol.codec import to_json
from ..protocol.errors import SpmdError
from ..protocol.expansion import shell_word
from ..protocol.records import HubAddress, Record, Secrets
from ..schedulers.base import JobState, Phase, Scheduler
from ..schedulers.hosts import guard
from ..schedulers.job_script.allocation import Plan, choose_python, job_script
from ..schedulers.job_script.node import AGENT, Program, is_contained
from ..schedulers.slurm import existing_job
from ..schedulers.slurm.job_step import Steps
from ..transport.remote_files import read_files, write_bulk, write_files
from . import known
from .bundle import UNFIT_PYTHON, bundle
from .site import Site, uses_slurm

START_TIMEOUT_S = 600.0  # importing torch from a cold network file system can take minutes
LOOK_GAP_S = 0.025
_LINGER_REMOTELY_S = 3600.0
_LINGER_LOCALLY_S = 600.0
_LOG_LINES = 15
_END_WAIT_TENTHS = 150


@dataclass(frozen=True)
class Progress:
    """What a job has reported in its folder."""

    stage: str
    ready: bool
    ended: bool
    errors: tuple[str, ...]
    reason: str


class Job:
    """Owns an allocation's record. Whichever thread holds the site's login calls it."""

    def __init__(self, site: Site, record: Record, host: int = 0) -> None:
        """A further plain `host` has a folder of its own, also where the hosts share a home."""
        self.site, self.record = site, record
        self.folder = _folder(site, record.id) + f"/host-{host}" * bool(host)
        self.was_queued = False  # when the scheduler was last asked
        self._is_ready = False

    @property
    def id(self) -> str:
        return self.record.job.partition(";")[0]

    @property
    def title(self) -> str:
        if self.record.step:
            return f"The step in job {self.id} on {self.site.name}"
        if self.record.machine:
            return f"The allocation on {self.record.options.get('hosts', self.site.name)}"
        return "The local allocation" if self.record.local else f"Job {self.id} on {self.site.name}"

    @property
    def scheduler(self) -> Scheduler:
        if self.record.step:
            return Steps(self.site.shell, self.folder)
        return self.site.scheduler(self.record.has_slurm)

    def state(self) -> JobState:
        state = self.scheduler.state(self.record)
        self.was_queued = state.phase is Phase.PENDING
        return state

    def progress(self, looks: int = 0) -> Progress:
        """First it takes that many `looks`, `LOOK_GAP_S` apart, for the start to be over."""
        names = (
            records.STAGE,
            records.READY,
            records.ENDED,
            records.REASON,
            records.ERROR_PREFIX + "*",
        )
        # A pattern lists the folder, which makes NFS notice new files.
        wait = f"""for _ in {{1..{looks}}}; do for file in *; do case $file in
            {records.READY} | {records.ENDED} | {records.ERROR_PREFIX}*) break 2 ;;
        esac; done; sleep {LOOK_GAP_S}; done; """
        files = read_files(self.site.shell, self.folder, " ".join(names), wait * bool(looks))
        errors = (
            text for name, text in sorted(files.items()) if name.startswith(records.ERROR_PREFIX)
        )
        return Progress(
            files.get(records.STAGE, ""),
            records.READY in files,
            records.ENDED in files,
            tuple(filter(None, errors)),
            files.get(records.REASON, ""),
        )

    def is_ready(self) -> bool:
        """Whether its ranks have started, which is asked only until they have."""
        self._is_ready = self._is_ready or self.progress().ready
        return self._is_ready

    def failed_first_node(self, state: JobState) -> str:
        """Its name, if the job runs on without it. SLURM allows that with --no-kill."""
        record = self.record
        if not (record.has_slurm and record.nodes > 1 and state.nodes) or record.step:
            return ""
        answer = self.site.shell.run(
            f"held=$(scontrol show hostnames {quote(state.nodes)}) && "
            f'head -n 1 {quote(f"{self.folder}/{records.NODES}")} | grep -vxF "$held"'
        )
        return "" if answer.status else answer.output.strip()

    def credentials(self) -> tuple[HubAddress, str] | None:
        """Where the hub listens and the key to it, while the allocation lasts."""
        files = read_files(self.site.shell, self.folder, f"{records.HUB} {records.SECRETS}")
        if len(files) < 2:
            return None
        key = records.load(Secrets, files[records.SECRETS]).key
        return records.load(HubAddress, files[records.HUB]), key

    def log_tail(self) -> str:
        """The end of the job's log under a heading, or nothing if the log is empty."""
        log = f"{self.folder}/{records.LOG}"
        tail = self.site.shell.run(f"tail -n {_LOG_LINES} {quote(log)} 2>/dev/null | cut -c -500")
        return f"\nThe end of {log}:\n{tail.output.rstrip()}" if tail.output.strip() else ""

    def end(self, hub_is_ending_it: bool = False) -> None:
        """Afterwards there is no secret, and no job unless it is the user's own."""
        if hub_is_ending_it:  # give it time, so that SLURM records it as completed
            self.site.shell.run(
                f"cd {quote(self.folder)} && for _ in {{1..{_END_WAIT_TENTHS}}}; do "
                f"ls | grep -qx {records.ENDED} && break; sleep 0.1; done"
            )
        self.scheduler.cancel(self.record)
        self.forget()

    def forget(self, user_knows: bool = True) -> None:
        """Remove the secret of a job that has ended."""
        known.forget(self.record)
        mark = f"; : >{records.TOLD}" if user_knows else ""
        self.site.shell.run(f"cd {quote(self.folder)} || exit; rm -f {records.SECRETS}*{mark}")

    def submit(self, plan: Plan, key: str) -> None:
        ship(self.site, plan, AGENT)
        keys = Secrets(key, dict(plan.request.env))
        texts = {
            records.RECORD: to_json(self.record),
            records.SCRIPT: job_script(plan),
            records.SECRETS: to_json(keys),
        }
        write_files(self.site.shell, self.folder, texts)
        self.note_id(self.scheduler.submit(plan))

    def note_id(self, job: str) -> None:
        self.rewrite(replace(self.record, job=job))

    def rewrite(self, record: Record) -> None:
        self.record = record
        write_files(self.site.shell, self.folder, {records.RECORD: to_json(self.record)})


def ship(site: Site, plan: Plan, program: Program) -> None:
    """Also spares a wait in the queue if the login node can tell that it would be in vain."""

    def is_missing() -> bool:
        return bool(site.shell.run(f"test -f {quote(plan.bundle)}").status)

    check_folder = partial(_check_folder, site, plan.request)
    check_python = partial(_check_python, site, plan, program)
    with site.shell.reading_ahead(check_folder, is_missing, check_python):
        check_folder()
        if not is_missing():
            return check_python()
    write_bulk(site.shell, plan.bundle, bundle().data)
    return check_python()


def _check_python(site: Site, plan: Plan, program: Program) -> None:
    request = plan.request
    by_path = (request.python or "/").startswith(("/", "~", "$"))
    if request.setup or is_contained(request) or not by_path:
        return  # which Python that is, only the job can tell
    if site.local and not request.python:
        return  # it is the notebook's own, and there is no queue
    known = "".join(f': "${{{name}?}}"\n' for name in values.variables(request.python))
    check = f"{known}{choose_python(plan)}\nbundle={quote(plan.bundle)}\n{program.check}"
    answer = site.shell.run(check)
    if answer.status == UNFIT_PYTHON:
        raise SpmdError(f"On {site.name}, {answer.output.strip().splitlines()[-1]}")


def _check_folder(site: Site, request: Request) -> None:
    """Before the queue, but only within home: any other may exist on the nodes alone."""
    cwd = request.cwd or ""
    if not cwd.startswith("~/") or "$" in cwd or is_contained(request):
        return
    if site.shell.run(f"[ ! -d ~ ] || cd -- {shell_word(cwd)}").status:
        raise SpmdError(
            f"The working folder {cwd} cannot be entered on {site.name}. "
            "Create it, or pass another cwd=."
        )


def bundle_path(site: Site) -> str:
    return f"{site.state_dir}/bundles/{bundle().name}"


def check_mounts(request: Request) -> None:
    if request.mounts and not request.container:
        raise SpmdError("mounts= goes with container=. With wrap=, use that command's own flags.")


def plan_job(site: Site, request: Request, owner: str) -> tuple[Job, Plan]:
    """A job that is not yet submitted, or with `job=` a step that is not yet started."""
    check_mounts(request)
    step = None
    if request.job:
        request, step = existing_job.fit(request, _held_by_user(site, request.job))
    is_plain = not (site.local or uses_slurm(site, request))
    if is_plain:
        guard.check(site.shell, request)
    allocation = f"{owner_tag(owner)}-{secrets.token_hex(4)}"
    default_linger = _LINGER_LOCALLY_S if site.local else _LINGER_REMOTELY_S
    linger = default_linger if request.linger is None else request.linger
    zipped = bundle_path(site)
    record = Record(
        allocation,
        owner,
        site.local,
        request.nodes,
        request.gpus.count,
        request.ranks_per_node,
        None if math.isinf(linger) else linger,
        START_TIMEOUT_S,
        request.fingerprint(),
        bundle=zipped,
        cluster=site.cluster,
    )
    if origin := request.origin:
        options = dict(origin.options)
        record = replace(
            record, profile=origin.name, profile_files=origin.files, profile_options=options
        )
    if step:
        options = record.options | {"job": str(request.job)}
        record = replace(
            record, options=options, job=step.job, step=True, version=records.STEP_RECORD_VERSION
        )
    if is_plain:
        record = replace(record, machine=site.machine, version=records.HOSTS_RECORD_VERSION)
    job = Job(site, record)
    plan = Plan(
        request,
        allocation,
        site.local,
        job.folder,
        zipped,
        sys.executable,
        os.getcwd(),
        step,
        0 if is_plain else None,
    )
    job.scheduler.command(plan)  # refuses what this scheduler cannot run
    return job, plan


def _held_by_user(site: Site, job: str) -> existing_job.HeldJob:
    if not site.has_slurm:
        raise SpmdError(
            f"No allocation on {site.name} has the id {job}, and SLURM is not in use there. "
            "For a cluster's job, pass host=."
        )
    return existing_job.look_up(site.shell, job)


def describe_plan(job: Job, plan: Plan) -> str:
    return job_script(plan) + notes_on(job.site, plan.request, job.scheduler.command(plan))


def notes_on(site: Site, request: Request, command: list[str], *first: str) -> str:
    """Comments to follow a job script. `env` is given by name only, as its values may be tokens."""
    notes = [
        *first,
        *[f"Profile: {request.origin}"] * bool(request.origin),
        *[f"The ranks also get: {', '.join(request.env)}"] * bool(request.env),
        f"Run on {site.name} as:",
        shlex.join(command),
    ]
    return "".join(f"\n# {line}" for line in "\n".join(notes).split("\n"))


def owner_tag(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:12]


def _folder(site: Site, allocation: str) -> str:
    return f"{site.state_dir}/allocations/{allocation}"
