"""Finding a way to the hub: straight to one of its addresses, or else through `srun`."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...jobs.job import Job
from ...jobs.srun_relay import relay
from ...protocol.errors import Code
from ...protocol.records import HubAddress
from ...transport.base import Route, TransportError

_RELAY = "srun"
_TRIES_OF_THE_KNOWN_WAY = 10  # each other way costs a timeout, which delays news of a failed node


class Routes:
    """Remembers the way that worked last. Whichever thread holds the login calls it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._known: str | None = None
        self._failures = self._place = 0
        self._route = Route()

    @property
    def is_relayed(self) -> bool:
        return self._known == _RELAY

    def address_of(self, hub: HubAddress) -> Route:
        job, problems = self._job, []
        ways = [*hub.hosts, *[_RELAY] * (not job.record.local)]
        if self._known and (self._failures + 1) % _TRIES_OF_THE_KNOWN_WAY:
            ways = [self._known]
        for way in ways:
            try:
                address = self._open(way, hub.port)
            except TransportError as error:
                problems.append(str(error))
            else:
                self._known, self._failures, self._route = way, 0, address
                self._place = hub.hosts.index(way) if way in hub.hosts else 0
                return address
        self._failures += 1
        raise TransportError(
            f"The first node of {job.title} cannot be reached ({'; '.join(problems)}). "
            "It may have failed, which SLURM takes some minutes to confirm.",
            code=Code.NO_START,
        )

    def _open(self, way: str, port: int) -> Route:
        return relay(self._job, port) if way == _RELAY else self.route_to(way, port)

    def route_to(self, host: str, port: int) -> Route:
        return self._job.site.shell.transport.route(host, port)

    def best_first(self, hosts: Sequence[str]) -> list[str]:
        """A node's addresses. Its networks are most likely in the order of the first node's."""
        return [*hosts[self._place :], *hosts[: self._place]]

    def note_heard(self) -> None:
        """Bytes came by another route. On a slow link, the hub's may be queued behind them."""
        self._route.heard_at = time.monotonic()
