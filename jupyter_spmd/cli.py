"""The `jupyter spmd` command: finding, ending and debugging allocations from a terminal."""

from __future__ import annotations

import argparse
import contextlib
import sys

from .client.allocation import Allocation
from .client.attachment import Attachment
from .client.user import USER
from .output.wording import count, duration
from .protocol.errors import SpmdError
from .schedulers.differences import NAMED, is_job
from .schedulers.job import Job, held_jobs
from .schedulers.profiles import with_profile
from .schedulers.request import OPTIONS, PLACE_OPTIONS, make_request
from .schedulers.site import open_site
from .terminal import prompt_with_history

_PLACE_OPTIONS = (*PLACE_OPTIONS, "profile")


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        request = make_request({name: getattr(arguments, name) for name in _PLACE_OPTIONS})
        request = with_profile(request, lambda text: print(text, file=sys.stderr), place_only=True)
        with contextlib.closing(open_site(request, USER)) as site:
            jobs = held_jobs(site)
            if arguments.command == "list":
                print("\n".join(map(_describe, jobs)) or f"No allocations on {site.name}.")
            elif arguments.command == "cancel":
                (job := _find(jobs, arguments.job)).end()
                print(f"{job.title} was cancelled." + " The job itself goes on." * job.record.step)
            else:
                rank = arguments.flagged_rank if arguments.rank is None else arguments.rank
                _debug(_find(jobs, arguments.job), rank)
    except (SpmdError, KeyboardInterrupt) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    place = argparse.ArgumentParser(add_help=False)
    for name in _PLACE_OPTIONS:
        place.add_argument("--" + name.replace("_", "-"), help=OPTIONS[name].help)
    parser = argparse.ArgumentParser(prog="jupyter spmd", description="Work with allocations.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", parents=[place], help="show the allocations that are held")
    cancel = commands.add_parser("cancel", parents=[place], help="end an allocation")
    cancel.add_argument("job", help="its job id or its name")
    debug = commands.add_parser("debug", parents=[place], help="open pdb on a rank")
    debug.add_argument("rank", nargs="?", type=int, help="by default, one that stopped or failed")
    debug.add_argument("--rank", type=int, dest="flagged_rank", help=argparse.SUPPRESS)
    debug.add_argument("--job", help="the allocation's job id or name, if there are several")
    return parser


def _describe(job: Job) -> str:
    state = job.state()
    left = "" if state.left is None else f", {duration(state.left)} left"
    ranks = count(job.record.world_size, "rank") + " in a job of your own" * job.record.step
    return f"{job.id}  {state.phase.value}{left}  {ranks}  {job.record.owner}"


def _find(jobs: list[Job], wanted: str | None) -> Job:
    found = [
        job
        for job in jobs
        if wanted is None or is_job(job.record, wanted) or job.record.owner == NAMED + wanted
    ]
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
    attachment = Attachment(job, in_control=False)
    try:
        with attachment.connected(), prompt_with_history():  # which learns the number of ranks
            Allocation(attachment).debug(rank)
    finally:
        attachment.detach()
