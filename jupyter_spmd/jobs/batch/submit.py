"""Making a run folder and queueing its job."""

from __future__ import annotations

import datetime
import os
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from shlex import quote

from ...options import values
from ...options.batch_request import BatchRequest
from ...protocol import batch_records, records
from ...protocol.batch_records import Launcher, RunRecord
from ...protocol.codec import to_json
from ...protocol.errors import SpmdError
from ...protocol.records import Secrets
from ...schedulers.job_script.allocation import Plan
from ...schedulers.job_script.batch import job_script, program, sbatch_command
from ...schedulers.slurm.batch_queue import Submission
from ...transport.remote_files import change_files, write_files
from ..job import bundle_path, check_mounts, notes_on, ship
from ..site import Site
from .run import Run, look_at, withdraw
from .status import BatchStatus

_OF_A_TASK = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS")


@dataclass(frozen=True)
class Command:
    """As in a record."""

    title: str
    script: str
    is_module: bool
    arguments: tuple[str, ...]
    source: str


def plan_run(site: Site, batch: BatchRequest, command: Command) -> tuple[Run, Plan]:
    request = batch.request
    check_mounts(request)
    _check_launcher(batch, command)
    now = datetime.datetime.now(datetime.timezone.utc)
    record = RunRecord(
        id=f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{secrets.token_hex(3)}",
        name=request.name or "",
        launcher=batch.launcher,
        nodes=request.nodes,
        procs=request.ranks_per_node,
        requeue=batch.requeue,
        signal=batch.signal,
        options=request.fingerprint(),
        cluster=site.cluster,
        **vars(command),
    )
    run = Run(site, record)
    paths = (run.folder, bundle_path(site), sys.executable, os.getcwd())
    return run, Plan(request, record.id, False, *paths)


def describe_run(run: Run, plan: Plan, batch: BatchRequest, notes: list[str]) -> str:
    record = run.record
    if record.launcher is Launcher.SRUN:
        each = f"Each task runs: python {record.title}"
    else:
        shape = f"--nnodes={record.nodes} --nproc-per-node={record.procs}"
        each = f"Each task runs: torchrun {shape} {record.title}"
    command = sbatch_command(plan, batch)
    return job_script(plan, batch) + notes_on(run.site, plan.request, command, each, *notes)


def queue_run(
    run: Run, plan: Plan, batch: BatchRequest, install_code: Callable[[str], None]
) -> tuple[Run, BatchStatus]:
    site = run.site
    ship(site, plan, program(batch.launcher))
    try:
        code = f"{run.folder}/{batch_records.CODE}"
        change_files(site.shell, f"mkdir -p {quote(code)}")
        install_code(code)
        texts = {
            records.RECORD: to_json(run.record),
            records.SCRIPT: job_script(plan, batch),
            records.SECRETS: to_json(Secrets("", dict(plan.request.env))),
        }
        write_files(site.shell, run.folder, texts)
        job = Submission(site.shell, batch).submit(plan)
        run = replace(run, record=replace(run.record, job=job))
        write_files(site.shell, run.folder, {records.RECORD: to_json(run.record)})
        ((status, row),) = look_at(site, [run])
        if row.remedy:
            raise SpmdError(
                f"Job {run.job} on {site.name} could never start ({row.reason}), "
                f"so it was withdrawn. {row.remedy}"
            )
    except BaseException as error:
        if not withdraw(run):
            raise SpmdError(
                f"{error}\nThe job could not be withdrawn. If `jupyter spmd list` shows it, it is "
                "queued and will run.".lstrip()
            ) from error
        raise
    return run, status


def _check_launcher(batch: BatchRequest, command: Command) -> None:
    if "launcher" in batch.typed or batch.request.ranks_per_node == 1:
        return
    for name in values.variables(*command.arguments):
        if name in _OF_A_TASK:
            raise SpmdError(
                f"Under torchrun, SLURM sees one task per node, so ${name} is not the rank's. "
                "Pass launcher=srun for one task per rank, or launcher=torchrun to keep it so."
            )
