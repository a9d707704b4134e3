"""Sending scripts to the queue, and finding them again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ...jobs.batch.run import Run, find_runs
from ...jobs.batch.status import BatchStatus
from ...jobs.batch.submit import describe_run, plan_run, queue_run
from ...jobs.site import Site, open_site
from ...options.batch_request import BatchRequest, inherit, make_batch_request
from ...options.profiles import with_profile
from ...options.request import MAX_VALUE_CHARS, PLACE_OPTIONS, Request, make_request
from ...output.wording import count
from ...protocol.errors import Interrupted, SpmdError
from .. import session
from ..ui.interrupts import interruptible
from ..ui.progress import ProgressLine
from .choose_code import Frozen, as_typed, freeze
from .job import BatchJob

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BatchOptions(session.Options, total=False):
    launcher: str
    requeue: int
    warn: str


@interruptible
def submit(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    module: bool = False,
    quiet: bool = False,
    **options: Unpack[BatchOptions],
) -> BatchJob:
    """Queue a script, or with `module` a module. The options are those of `%spmd_submit`."""
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise SpmdError('args takes a list, as in submit("train.py", ["--lr", 0.1]).')
    batch = read_request(options)
    if batch.request.dry_run:
        raise SpmdError("dry_run is an option of the %spmd_submit magic only.")
    return submit_request(batch, _text(script), module, list(map(str, args)), quiet)


@interruptible
def submitted(
    name: str | int | None = None,
    *,
    host: str | None = None,
    profile: str | None = None,
    ssh_config: str | os.PathLike[str] | None = None,
    ssh: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
) -> list[BatchJob]:
    """Your batch jobs with that name or job id, or all, ended ones too. The oldest is first."""
    place = {"host": host, "ssh_config": ssh_config, "ssh": ssh, "state_dir": state_dir}
    typed = make_request(place | {"profile": profile}).typed
    request = make_request({**inherit(typed, session.default.request), **typed})
    with _visiting(with_profile(request, session.default.ui.tell, True, without=("job",))) as site:
        wanted = None if name is None else str(name)
        return [BatchJob(run, session.default.ui) for run in find_runs(site, wanted, ended=True)]


def read_request(options: Mapping[str, Any]) -> BatchRequest:
    return make_batch_request(options, session.default.request, session.default.ui.tell)


def dry_run(batch: BatchRequest, script: str, is_module: bool, arguments: Sequence[str]) -> str:
    _check_words(script, arguments)
    with _visiting(batch.request) as site:
        frozen = freeze(
            site,
            batch.request,
            as_typed(script, is_module, arguments),
            ProgressLine(session.default.ui, True),
        )
        run, plan = plan_run(site, batch, frozen.command)
        return describe_run(run, plan, batch, _notes(batch, frozen))


def submit_request(
    batch: BatchRequest, script: str, is_module: bool, arguments: Sequence[str], quiet: bool = False
) -> BatchJob:
    _check_words(script, arguments)
    with ProgressLine(session.default.ui, quiet) as progress, _visiting(batch.request) as site:
        try:
            frozen = freeze(site, batch.request, as_typed(script, is_module, arguments), progress)
            run, plan = plan_run(site, batch, frozen.command)
            run, status = queue_run(run, plan, batch, frozen.install)
        except KeyboardInterrupt:
            raise Interrupted("This job was not submitted.") from None
        progress.result = "\n".join(_banner(batch, run, status, frozen))
    return BatchJob(run, session.default.ui)


def _text(script: str | os.PathLike[str]) -> str:
    return script.as_posix() if isinstance(script, PurePath) else os.fspath(script)


def _check_words(script: str, arguments: Sequence[str]) -> None:
    if not script.strip() or script.startswith("-"):
        raise SpmdError("Name a script first. For a module, pass its name and module=True.")
    if any("\0" in word or len(word) > MAX_VALUE_CHARS for word in (script, *arguments)):
        raise SpmdError(f"An argument must be text of at most {MAX_VALUE_CHARS:,} characters.")


@contextlib.contextmanager
def _visiting(request: Request) -> Iterator[Site]:
    """The login is kept, so that a sweep asks for one code. No shell stays on the login node."""
    place = tuple(getattr(request, name) for name in PLACE_OPTIONS)
    with session.naming_the_profile(request):
        if not (site := session.default.batch_sites.get(place)):
            if not (site := open_site(request, session.default.ui)).has_slurm:
                site.close()
                raise SpmdError(
                    f"Batch jobs need SLURM, which is not in use on {site.name}. Pass host= a "
                    "cluster's login node, or run the script with %spmd_run."
                )
            session.default.batch_sites[place] = site
            session.at_exit(site.close)
        with contextlib.closing(site.shell):
            yield site


def _notes(batch: BatchRequest, frozen: Frozen) -> list[str]:
    inherited = f"As in %allocate: {', '.join(batch.inherited)}"
    return [*frozen.notes, *[inherited] * bool(batch.inherited)]


def _banner(batch: BatchRequest, run: Run, status: BatchStatus, frozen: Frozen) -> Iterator[str]:
    record, request = run.record, batch.request
    again = f"up to {count(record.requeue, 'requeue')}" if record.requeue else "no requeue"
    yield (
        f"Job {run.job} on {run.site.name} is {status.state.value}: "
        f"{count(record.world_size, 'rank')} on {count(record.nodes, 'node')} "
        f"under {record.launcher.value}, with {again}."
    )
    yield f"Run folder: {run.folder}"
    yield from _notes(batch, frozen)
    if request.origin:
        yield f"Profile: {request.origin}"
