"""The `jupyter spmd` command: allocations whose notebook is not at hand."""

from __future__ import annotations

import argparse
import contextlib
import sys

from .output.wording import count, duration
from .protocol.errors import SpmdError
from .schedulers.job import Job, held_jobs
from .schedulers.request import OPTIONS, make_request
from .schedulers.site import open_site

_PLACE_OPTIONS = ("host", "ssh_config", "state_dir")


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        request = make_request({name: getattr(arguments, name) for name in _PLACE_OPTIONS})
        with contextlib.closing(open_site(request)) as site:
            jobs = held_jobs(site)
            if arguments.command == "list":
                print("\n".join(map(_describe, jobs)) or f"No allocations on {site.name}.")
            else:
                _cancel(jobs, arguments.job)
    except SpmdError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    place = argparse.ArgumentParser(add_help=False)
    for name in _PLACE_OPTIONS:
        place.add_argument("--" + name.replace("_", "-"), help=OPTIONS[name].help)
    parser = argparse.ArgumentParser(prog="jupyter spmd", description="Find and end allocations.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", parents=[place], help="show the allocations that are held")
    cancel = commands.add_parser("cancel", parents=[place], help="end an allocation")
    cancel.add_argument("job", help="its job id or its name")
    return parser


def _describe(job: Job) -> str:
    state = job.state()
    left = "" if state.left is None else f", {duration(state.left)} left"
    ranks = count(job.record.world_size, "rank")
    return f"{job.id}  {state.phase.value}{left}  {ranks}  {job.record.owner}"


def _cancel(jobs: list[Job], wanted: str) -> None:
    for job in jobs:
        if wanted == job.id or f"name {wanted}" == job.record.owner:
            job.end()
            print(f"{job.title} was cancelled.")
            return
    raise SpmdError(f"No allocation has the job id or name {wanted!r}. See `jupyter spmd list`.")
