"""Run folders and their jobs: finding them, reading their state and log, and cancelling them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from shlex import quote

from ...output.screen import visible
from ...protocol import batch_records, records
from ...protocol.batch_records import RunRecord
from ...protocol.errors import SpmdError
from ...schedulers.slurm.batch_queue import Queue, Row
from ...transport.remote_files import read_files
from ..site import Site
from .status import REPORTS, BatchState, BatchStatus, status_of

MAX_LOG_BYTES = 16 * 2**20
_NEWEST_SEARCHED = 1000


@dataclass(frozen=True)
class Run:
    site: Site
    record: RunRecord

    @property
    def folder(self) -> str:
        return f"{runs_folder(self.site)}/{self.record.id}"

    @property
    def job(self) -> str:
        return self.record.job.partition(";")[0]

    def is_called(self, wanted: str | None) -> bool:
        record = self.record
        return wanted in (None, *filter(None, (self.job, record.job, record.name, record.id)))

    def log(self, lines: int | None) -> str:
        """Its end, as a terminal would show it."""
        script = f"ls >/dev/null; tail -c {MAX_LOG_BYTES} {records.LOG} 2>/dev/null"
        script += "" if lines is None else f" | tail -n {lines}"
        answer = self.site.shell.run(f"cd {quote(self.folder)} || exit; {script}; true")
        if answer.status:
            raise SpmdError(f"The run folder {self.folder} on {self.site.name} is gone.")
        return "\n".join(map(visible, answer.output.removesuffix("\n").split("\n")))


def runs_folder(site: Site) -> str:
    return f"{site.state_dir}/runs"


def find_runs(site: Site, wanted: str | None = None, ended: bool = False) -> list[Run]:
    """The oldest first. Without `ended`, only those that are not known to have ended."""
    listing = f"ls -d */{records.SECRETS} 2>/dev/null | sed s/{records.SECRETS}/{records.RECORD}/"
    listing += f"; ls | tail -n {_NEWEST_SEARCHED} | sed 's|$|/{records.RECORD}|'" if ended else ""
    texts = read_files(site.shell, runs_folder(site), f"$({listing})")
    found = (Run(site, batch_records.load(texts[name])) for name in sorted(texts))
    return [
        run
        for run in found
        if run.is_called(wanted)
        and (not run.record.cluster or site.cluster in ("", run.record.cluster))
    ]


def statuses(site: Site, chosen: Sequence[Run]) -> list[BatchStatus]:
    """Also clears away the `env` values of jobs that have ended without doing so."""
    return [status for status, _ in look_at(site, chosen)]


def look_at(site: Site, chosen: Sequence[Run]) -> list[tuple[BatchStatus, Row]]:
    if not chosen:
        return []
    rows = Queue(site.shell).rows(run.record for run in chosen)  # first: reports precede an end
    patterns = " ".join(f"{quote(run.record.id)}/{name}" for run in chosen for name in REPORTS)
    reports: dict[str, dict[str, str]] = defaultdict(dict)
    for path, text in read_files(site.shell, runs_folder(site), patterns).items():
        folder, _, name = path.partition("/")
        reports[folder][name] = text
    found, unreported = [], {}
    for run in chosen:
        row, reported = rows[run.record.id], reports[run.record.id]
        found.append((status := status_of(run.record, row, reported), row))
        if status.state.has_ended and batch_records.OUTCOME not in reported:
            unreported[run.folder] = status.state
    _close(site, unreported)
    return found


def cancel(site: Site, chosen: Sequence[Run]) -> list[Run]:
    """Returns those that had not ended."""
    live = []
    for run, (status, row) in zip(chosen, look_at(site, chosen), strict=True):
        if not (row.is_answer or status.state.has_ended):
            raise SpmdError(f"SLURM does not answer, so nothing was cancelled:\n{row.reason}")
        if not status.state.has_ended:
            live.append(replace(run, record=replace(run.record, job=run.record.job or row.job)))
    Queue(site.shell).cancel_all(run.record.job for run in live if run.job)
    # With no secrets, a job that was just requeueing itself does not start its script again.
    _close(site, {run.folder: BatchState.CANCELLED for run in live})
    return live


def withdraw(run: Run) -> bool:
    """Leave nothing of a submission that went wrong. False if its job may still be queued."""
    shell, folder = run.site.shell, quote(run.folder)
    try:
        if shell.run(f"command -v sbatch && test -e {folder}/{records.SECRETS}").status == 0:
            cancel(run.site, [run])
        shell.run(f"rm -rf {folder}")
    except SpmdError:  # the first error is the one to report
        return False
    return True


def _close(site: Site, outcomes: dict[str, BatchState]) -> None:
    lines = [
        f"cd {quote(folder)} && rm -f {records.SECRETS} "
        f"&& echo {state.value} >{batch_records.OUTCOME}"
        for folder, state in outcomes.items()
    ]
    if lines:
        site.shell.run("\n".join(lines))
