"""Reading a journal from its file, which needs no hub."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator
from shlex import quote

from ..protocol import records
from ..protocol.errors import SpmdError
from ..protocol.events import Event, read_events
from .job import Job

_PAGE_BYTES = 2**20
_LINE_START = '^\\{{"type":"{}","number":[0-9]+,"task":({}),'


def events_of_cell(job: Job, cell: int | None) -> Iterator[Event]:
    """Of the latest run of that cell, or of the latest cell."""
    fields = '"ranks":"[^"]*","kind":"cell","cell":[0-9]+(,"kernel":[0-9]+)?'
    lines = _grep(job, _LINE_START.format("Started", "[0-9]+") + fields).splitlines()
    starts = (json.loads(line.partition(":")[2] + "}") for line in reversed(lines))
    for (number, _), run in itertools.groupby(starts, lambda s: (s["cell"], s.get("kernel"))):
        if cell in (None, number):
            return events_of_tasks(job, [start["task"] for start in run])
    which = "no cell" if cell is None else f"no cell {cell}"
    raise SpmdError(f"{job.title} has {which} in its journal, {_path(job)}.")


def events_of_tasks(job: Job, tasks: Collection[int], position: int = 0) -> Iterator[Event]:
    ours = _LINE_START.format("[A-Za-z]+", "|".join(map(str, tasks)))
    if not (found := _grep(job, ours, " | sed -n '1p;$p'").split()):
        return
    first, last = (int(line.partition(":")[0]) for line in found)
    yield from read_events(_lines(job, max(first, position), last), tasks)


def _path(job: Job) -> str:
    return f"{job.folder}/{records.JOURNAL}"


def _grep(job: Job, pattern: str, then: str = "") -> str:
    """Each match after its offset and a colon."""
    with contextlib.closing(job.site.shell) as shell:
        script = f"LC_ALL=C grep -Eabo {quote(pattern)} {quote(_path(job))} 2>/dev/null{then}"
        return shell.run(script).output


def _lines(job: Job, start: int, last: int) -> Iterator[bytes]:
    """The whole lines that begin from `start` to `last`. A journal is ASCII."""
    pending = bytearray()
    with contextlib.closing(job.site.shell) as shell:
        while start <= last:
            script = f"tail -c +{start + len(pending) + 1} {quote(_path(job))} 2>/dev/null"
            if not (page := shell.run(f"{script} | head -c {_PAGE_BYTES}").output.encode()):
                return
            pending += page
            end = pending.rfind(b"\n") + 1
            yield from bytes(pending[:end]).splitlines()
            del pending[:end]
            start += end
