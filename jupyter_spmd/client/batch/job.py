"""The handle of a batch job."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ...jobs.batch import run as run_folder
from ...jobs.batch.run import Run
from ...jobs.batch.status import BatchState, BatchStatus
from ...jobs.site import Site
from ...protocol.errors import Interrupted, SpmdError
from ...transport.base import TransportError
from ..ui.interrupts import interruptible
from ..ui.user_interface import UserInterface

_FIRST_GAP_S = 0.5
_LONGEST_GAP_S = 30.0  # squeue costs the whole cluster
_LINES_OF_A_FAILURE = 40


class _Log(str):
    """As a cell's result, it shows as text and not in quotes."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class BatchJob:
    """A script in the queue. `submit` and `submitted` return these."""

    def __init__(self, run: Run, ui: UserInterface) -> None:
        self._run, self._ui = run, ui

    def __repr__(self) -> str:
        return f"<BatchJob {self.job} on {self._run.site.name}: {self._run.record.title}>"

    @property
    def job(self) -> str:
        """SLURM's job id, which requeueing keeps."""
        return self._run.job

    @property
    def folder(self) -> str:
        """The run folder, on the cluster."""
        return self._run.folder

    @interruptible
    def status(self) -> BatchStatus:
        with contextlib.closing(self._run.site.shell):
            return run_folder.statuses(self._run.site, [self._run])[0]

    @interruptible
    def logs(self, lines: int | None = 200) -> str:
        """The last lines that the job has printed, over all of its starts. `None` gives all."""
        if lines is not None and (type(lines) is not int or lines < 1):
            raise SpmdError("lines= takes a whole number from 1, or None for the whole log.")
        with contextlib.closing(self._run.site.shell):
            return _Log(self._run.log(lines))

    def cancel(self) -> None:
        """End it for good. Its run folder stays."""
        cancel([self])

    @interruptible
    def wait(self) -> BatchStatus:
        """Wait for its end, through any requeues. Raises `SpmdError` unless it completed."""
        try:
            status = self._follow()
        except KeyboardInterrupt:
            raise Interrupted(f"Job {self.job} goes on. Its cancel() ends it.") from None
        finally:
            self._ui.frontend.progress("", final=True)
        if status.state is not BatchState.COMPLETED:
            log = self.logs(_LINES_OF_A_FAILURE)
            raise SpmdError(f"{status}" + (f"\nThe end of its log:\n{log}" if log else ""))
        return status

    def _follow(self) -> BatchStatus:
        site, began = self._run.site, time.monotonic()
        while True:
            try:
                with contextlib.closing(site.shell):
                    ((status, row),) = run_folder.look_at(site, [self._run])
            except TransportError as error:
                self._ui.frontend.progress(f"Job {self.job}: reconnecting. {error}")
            else:
                if status.state.has_ended or row.remedy:
                    return status
                self._ui.frontend.progress(f"{status} An interrupt leaves it running.")
            time.sleep(min(_FIRST_GAP_S + (time.monotonic() - began) / 5, _LONGEST_GAP_S))


@interruptible
def cancel(jobs: BatchJob | Iterable[BatchJob]) -> None:
    """Cancel batch jobs, such as those of a sweep. Any that have ended stay as they are."""
    chosen = jobs.values() if isinstance(jobs, dict) else jobs
    by_site: dict[Site, list[Run]] = defaultdict(list)
    for job in chosen if isinstance(chosen, Iterable) else [chosen]:
        if not isinstance(job, BatchJob):
            raise SpmdError(
                "cancel takes the jobs that submit returned. For a name or an id, write "
                "cancel(submitted(NAME))."
            )
        by_site[job._run.site].append(job._run)
    for site, runs in by_site.items():
        with contextlib.closing(site.shell):
            run_folder.cancel(site, runs)
