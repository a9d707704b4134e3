"""The `jupyter spmd` command: working with allocations from a terminal."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator

from .client import session
from .client.allocation import Allocation
from .client.connection.job_link import JobLink
from .client.doctor import Finding, Verdict, examine
from .jobs import read_journal
from .jobs.batch import run as batch
from .jobs.find import held_jobs, is_called, recent_job
from .jobs.job import Job
from .jobs.site import Site, open_site
from .options.profiles import with_profile
from .options.request import OPTIONS, PLACE_OPTIONS, Request, make_request
from .output.exact import ExactOutput
from .output.wording import count, duration
from .protocol.errors import SpmdError
from .protocol.ranks import select_ranks
from .terminal import prompt_with_history

_PLACE_OPTIONS = (*PLACE_OPTIONS, "hosts", "profile")
_DOCTOR_OPTIONS = ("python", "setup", "partition", "account", "gpus", "scheduler")


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "doctor":
            return _doctor(arguments)
        with contextlib.closing(
            open_site(_request(arguments, place_only=True), session.default.ui)
        ) as site:
            _carry_out(arguments, site)
    except (SpmdError, KeyboardInterrupt) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _request(arguments: argparse.Namespace, place_only: bool) -> Request:
    names = (*_PLACE_OPTIONS, *_DOCTOR_OPTIONS)
    request = make_request({name: vars(arguments).get(name) for name in names})
    return with_profile(request, lambda text: print(text, file=sys.stderr), place_only)


def _carry_out(arguments: argparse.Namespace, site: Site) -> None:
    if arguments.command == "list":
        lines = [*map(_describe, held_jobs(site)), *_describe_batch_jobs(site)]
        print("\n".join(lines) or f"No allocations on {site.name}.")
    elif arguments.command == "cancel":
        _cancel(site, arguments.job)
    elif arguments.command == "output":
        _print_output(site, arguments)
    else:
        rank = arguments.flagged_rank if arguments.rank is None else arguments.rank
        _debug(_find(held_jobs(site), arguments.job), rank)


def _cancel(site: Site, wanted: str) -> None:
    """All that has this name, as the jobs of a sweep do."""
    cancelled = batch.cancel(site, _batch_jobs(site, wanted))
    for run in cancelled:
        print(f"Job {run.job or run.record.id} on {site.name} was cancelled.")
    held = [job for job in held_jobs(site) if is_called(job, wanted)]
    if not (held or cancelled) and (ended := _batch_jobs(site, wanted, ended=True)):
        print(f"Job {ended[-1].job or ended[-1].record.id} on {site.name} has already ended.")
    elif held or not cancelled:
        (job := _find(held, wanted)).end()
        print(
            f"{job.title} was cancelled." + (" The job itself goes on." if job.record.step else "")
        )


def _batch_jobs(site: Site, wanted: str | None = None, ended: bool = False) -> list[batch.Run]:
    return batch.find_runs(site, wanted, ended) if site.has_slurm else []


def _describe_batch_jobs(site: Site) -> Iterator[str]:
    found = _batch_jobs(site)
    for run, status in zip(found, batch.statuses(site, found), strict=True):
        if not status.state.has_ended:
            record = run.record
            left = "" if status.time_left is None else f", {duration(status.time_left)} left"
            ranks, name = count(record.world_size, "rank"), record.name and f"name {record.name}, "
            yield f"{status.job}  {status.state.value}{left}  {ranks}  {name}batch {record.title}"


def _doctor(arguments: argparse.Namespace) -> int:
    arguments.host = arguments.named_host or arguments.host
    request, failed = _request(arguments, place_only=False), False
    if request.origin:
        print(Finding("Profile", Verdict.OK, str(request.origin)))
    for finding in examine(request):
        print(finding, flush=True)
        failed |= finding.verdict is Verdict.FAILED
    return int(failed)


def _print_output(site: Site, arguments: argparse.Namespace) -> None:
    if not (job := recent_job(site, arguments.job)):
        if found := _batch_jobs(site, arguments.job, ended=True):
            print(found[-1].log(None))
            return
        raise SpmdError(
            f"No recent allocation on {site.name} has the job id or name {arguments.job!r}. "
            "For a cluster's, pass --host."
        )
    record = job.record
    events = read_journal.events_of_cell(job, arguments.cell)
    started = next(events)
    # `%spmd_restart procs=` may have given each node more ranks than the record says.
    procs = max(record.procs, math.ceil((max(started.ranks) + 1) / record.nodes))
    exact = ExactOutput(select_ranks(arguments.ranks, record.nodes * procs, procs))
    for event in itertools.chain([started], events):
        exact.apply(event)
    print(exact.under_headings(), end="")


def _parser() -> argparse.ArgumentParser:
    place = argparse.ArgumentParser(add_help=False)
    for name in _PLACE_OPTIONS:
        place.add_argument("--" + name.replace("_", "-"), help=OPTIONS[name].help)
    parser = argparse.ArgumentParser(prog="jupyter spmd", description="Work with allocations.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", parents=[place], help="show allocations and batch jobs")
    cancel = commands.add_parser("cancel", parents=[place], help="end an allocation or batch jobs")
    cancel.add_argument("job", help="a job id, or a name, which a sweep's jobs can share")
    debug = commands.add_parser("debug", parents=[place], help="open pdb on a rank")
    debug.add_argument("rank", nargs="?", type=int, help="by default, one that stopped or failed")
    debug.add_argument("--rank", type=int, dest="flagged_rank", help=argparse.SUPPRESS)
    debug.add_argument("--job", help="the allocation's job id or name, if there are several")
    output = commands.add_parser(
        "output", parents=[place], help="print a cell's output or a batch job's log"
    )
    output.add_argument("job", help="its job id or its name")
    output.add_argument("--cell", type=int, help="the cell's number (default: the latest)")
    output.add_argument("--ranks", default="all", help="such as 0-3,6")
    doctor = commands.add_parser("doctor", parents=[place], help="check what %%allocate needs")
    doctor.add_argument("named_host", nargs="?", metavar="HOST", help="by default, the profile's")
    for name in _DOCTOR_OPTIONS:
        doctor.add_argument("--" + name, help=OPTIONS[name].help)
    return parser


def _describe(job: Job) -> str:
    state = job.state()
    left = "" if state.left is None else f", {duration(state.left)} left"
    ranks = count(job.record.world_size, "rank") + (
        " in a job of your own" if job.record.step else ""
    )
    return f"{job.id}  {state.phase.value}{left}  {ranks}  {job.record.owner}"


def _find(jobs: list[Job], wanted: str | None) -> Job:
    found = [job for job in jobs if is_called(job, wanted)]
    if wanted is not None and not found:
        raise SpmdError(
            f"No allocation has the job id or name {wanted!r}. See `jupyter spmd list`."
        )
    if not found:
        raise SpmdError("No allocation is held here. For a cluster's, pass --host.")
    if wanted is None and len(found) > 1:
        raise SpmdError("\n".join(["Choose an allocation with --job:", *map(_describe, found)]))
    return found[0]


def _debug(job: Job, rank: int | None) -> None:
    link = JobLink(job, session.default.ui, in_control=False)
    try:
        with link.connected(), prompt_with_history():  # which learns the number of ranks
            Allocation(link).debug(rank)
    finally:
        link.detach()
