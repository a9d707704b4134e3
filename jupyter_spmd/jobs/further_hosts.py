"""Starting the agents on the plain hosts beyond the first, with which no folder need be shared.

The notebook logs in to each, and carries the hub's address there. Once the ranks run, the hub is
their only tie: an agent that loses it ends with all that it has started.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ..protocol import records
from ..protocol.errors import SpmdError
from ..schedulers.hosts import guard
from ..schedulers.job_script.allocation import Plan
from ..transport.remote_files import read_files, write_files
from .job import Job, bundle_path
from .wait_for_start import check_start


class FurtherHosts:
    def __init__(self, first: Job, parts: list[tuple[Job, Plan]]) -> None:
        self._first, self._parts = first, parts
        self._have_address = not parts

    def submit(self, key: str) -> None:
        for job, plan in self._parts:
            job.submit(plan, key)

    def look(self) -> None:
        """While the start lasts. Raises if it has failed on one of them."""
        first = self._first
        if not self._have_address and (
            hub := read_files(first.site.shell, first.folder, records.HUB)
        ):
            for job, _ in self._parts:
                write_files(job.site.shell, job.folder, hub)
            self._have_address = True
        for job, _ in self._parts:
            check_start(job, job.progress(), f"The start on {job.site.name}")


@contextlib.contextmanager
def further_hosts(first: Job, plan: Plan) -> Iterator[FurtherHosts]:
    """All are checked before anything starts. If the block fails, nothing is left on them."""
    parts = []
    with contextlib.ExitStack() as logins:
        for number, name in enumerate(plan.request.hosts[1:], 1):
            assert first.site.open_another
            site = logins.enter_context(contextlib.closing(first.site.open_another(name)))
            guard.check(site.shell, plan.request)
            job = Job(site, first.record, number)
            parts.append(
                (job, replace(plan, folder=job.folder, bundle=bundle_path(site), host=number))
            )
        try:
            yield FurtherHosts(first, parts)
        except BaseException:
            for job, _ in parts:
                with contextlib.suppress(SpmdError):  # it gives up by itself, without a hub
                    job.scheduler.cancel(job.record)
            raise
