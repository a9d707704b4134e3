"""Finding a way to the hub: straight to one of its addresses, or else through a relay."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator, Sequence
from functools import partial

from ...jobs.job import Job
from ...jobs.relay import relay
from ...protocol.errors import Code
from ...protocol.records import HubAddress
from ...transport.base import Route, TransportError
from ...transport.timed_call import Attempt

_RELAY = "<relay>"
_HEAD_START_S = 0.5  # of the best address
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
        job, problems = self._job, list[str]()
        ways = [*hub.hosts, *[_RELAY] * (not job.record.local)]
        if self._known and (self._failures + 1) % _TRIES_OF_THE_KNOWN_WAY:
            ways = [self._known]
        hosts = [way for way in ways if way != _RELAY]
        found = next(self.open_to(hosts, hub.port, problems), None)
        if not found and _RELAY in ways:
            try:
                found = _RELAY, relay(job, hub.port)
            except TransportError as error:
                problems.append(str(error))
        if not found:
            self._failures += 1
            slow = ", which SLURM takes some minutes to confirm" * job.record.has_slurm
            raise TransportError(
                f"The first node of {job.title} cannot be reached ({'; '.join(problems)}). "
                f"It may have failed{slow}.",
                code=Code.NO_START,
            )
        (self._known, self._route), self._failures = found, 0
        self._place = hub.hosts.index(self._known) if self._known in hub.hosts else 0
        return self._route

    def open_to(
        self, hosts: Sequence[str], port: int, problems: list[str]
    ) -> Iterator[tuple[str, Route]]:
        """Those that answer, in order. Behind a firewall that drops, all time out together."""
        route, unused = self.route_to, dict[str, Attempt[Route]]()
        try:
            for at, host in enumerate(hosts):
                attempt = unused[host] = unused.get(host) or Attempt(partial(route, host, port))
                while not attempt.ends_within(_HEAD_START_S):
                    for later in {*hosts[at:]} - unused.keys():
                        unused[later] = Attempt(partial(route, later, port))
                try:
                    yield host, unused.pop(host).result()
                except (OSError, TransportError) as error:
                    problems.append(str(error))
        finally:
            for attempt in unused.values():
                attempt.abandon(_close)

    def route_to(self, host: str, port: int) -> Route:
        return self._job.site.shell.transport.route(host, port)

    def best_first(self, hosts: Sequence[str]) -> list[str]:
        """A node's addresses. Its networks are most likely in the order of the first node's."""
        return [*hosts[self._place :], *hosts[: self._place]]

    def note_heard(self) -> None:
        """Bytes came by another route. On a slow link, the hub's may be queued behind them."""
        self._route.heard_at = time.monotonic()


def _close(route: Route) -> None:
    """One that passes through this process waits for its one connection."""
    with contextlib.suppress(OSError):
        socket.create_connection(route, _HEAD_START_S).close()
