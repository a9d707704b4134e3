"""%spmd_keep: starting and stopping snapshots, and taking one at once."""

from __future__ import annotations

import contextlib
import keyword
import os
from collections.abc import Iterator, Sequence

from ...options import values
from ...options.values import read_option
from ...output.wording import count, describe_snapshot, duration
from ...protocol.codec import Message
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.ranks import Ranks
from ...protocol.snapshots import (
    GetKeeping,
    Keeping,
    KeepSettings,
    MeasureState,
    StartKeeping,
    StopKeeping,
    TakeSnapshot,
)
from ...protocol.transfers import PREDEFINED
from ..cells.calls import CallFailed, call
from ..cells.pausing import when_free
from ..connection.job_link import JobLink
from ..connection.requests import HubConnection

DEFAULT_EVERY_S = 300
NO_SETUP = (
    "Warning: no cell has been run as `%%spmd setup`. %spmd_resume runs those again, to build the "
    "objects on new ranks."
)
_SAY_AFTER_S = 2.0
_OFF = "Nothing is being kept. Name what to keep, as in `%spmd_keep model opt step`."


def read_settings(
    names: Sequence[str],
    ranks: Ranks | None,
    every: str | float | None,
    steps: int | str | None,
    folder: str | os.PathLike[str] | None,
) -> KeepSettings:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        parts = name.split(".") if isinstance(name, str) else [""]
        if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
            raise SpmdError(f"{str(name)[:40]!r} is not the name of a variable or an attribute.")
        if name in PREDEFINED:
            raise SpmdError(f"Each rank has its own `{name}`, also after a resume. Leave it out.")
        if whole := next((each for each in names if name.startswith(f"{each}.")), None):
            raise SpmdError(f"`{name}` is part of `{whole}`. Name only one of them.")
    if not names:
        raise SpmdError(_OFF)
    number = 0 if steps is None else read_option("steps", values.whole_number(1, 10**9 - 1), steps)
    every = f"{every:f}s" if isinstance(every, int | float) else every
    seconds = (
        DEFAULT_EVERY_S * (not number) if every is None else read_option("every", _time, every)
    )
    place = "" if folder is None else read_option("dir", values.line, os.fspath(folder))
    on_disk = None if place.lower() == "none" else place
    return KeepSettings(tuple(dict.fromkeys(names)), ranks, seconds, number, on_disk)


def _time(text: str) -> float:
    if text.strip().isdecimal():
        raise ValueError("a time with its unit, such as 90s or 2m. For steps, use steps=")
    if not (seconds := values.seconds(text)):
        raise ValueError("a time that is more than 0, such as 2m")
    return seconds


def start(
    link: JobLink, connection: HubConnection, settings: KeepSettings, takes_one: bool = False
) -> Keeping:
    """A first snapshot is taken only if there is none, as the model may just have been built."""
    ranks = _ranks_of(link, settings)

    def begin() -> Keeping:
        sizes = call(connection, ranks, MeasureState(settings.names, len(ranks)))
        by_rank = (sizes[rank].in_memory if rank in sizes else 0 for rank in range(link.world_size))
        on_disk = sum(each.on_disk for each in sizes.values())
        state = _ask(link, connection, StartKeeping(settings, link.job.id, tuple(by_rank), on_disk))
        call(connection, ranks, TakeSnapshot(state.grant, bool(state.newest) and not takes_one))
        return state

    with _saying("Nothing is kept."):
        when_free(connection, ranks, begin)
    return _ask(link, connection, GetKeeping())


def take_now(link: JobLink, connection: HubConnection) -> Keeping:
    if not (settings := _ask(link, connection, GetKeeping()).settings):
        raise SpmdError(_OFF)

    def take() -> None:
        call(connection, ranks, TakeSnapshot(_ask(link, connection, GetKeeping()).grant))

    with _saying("No snapshot was taken, and earlier ones stay as they are."):
        when_free(connection, ranks := _ranks_of(link, settings), take)
    if (state := written(link, connection)).problem:
        raise SpmdError(f"{state.problem} Earlier snapshots stay as they are.")
    return state


def written(link: JobLink, connection: HubConnection) -> Keeping:
    return _ask(link, connection, GetKeeping(waits=True))


def look(link: JobLink, connection: HubConnection) -> Keeping:
    return _ask(link, connection, GetKeeping())


def stop(link: JobLink, connection: HubConnection) -> Keeping:
    return _ask(link, connection, StopKeeping())


def _ask(link: JobLink, connection: HubConnection, request: Message) -> Keeping:
    state = wait_for(connection, request, "Waiting for the nodes and the disk.")
    assert isinstance(state, Keeping)
    link.monitor.snapshot = state.newest
    return state


def wait_for(connection: HubConnection, request: Message, doing: str) -> Message:
    """The reply to a request that may wait for a write of any size."""
    frontend, has_said = connection.ui.frontend, False
    try:
        with connection.exchange() as exchange:
            exchange.send(request)
            while not (frame := exchange.wait(_SAY_AFTER_S)):
                has_said = True
                frontend.progress(doing)
    except KeyboardInterrupt:
        raise Interrupted("No longer waiting. %spmd_status shows how things stand.") from None
    finally:
        if has_said:
            frontend.progress("", final=True)
    return frame.message


def _ranks_of(link: JobLink, settings: KeepSettings) -> Ranks:
    return settings.ranks or frozenset(range(link.world_size))


@contextlib.contextmanager
def _saying(outcome: str) -> Iterator[None]:
    try:
        yield
    except CallFailed as failure:
        raise SpmdError(f"{outcome} {failure}") from None


def describe(state: Keeping) -> str:
    if not (settings := state.settings):
        lines = [_OFF]
    else:
        when = [f"every {duration(settings.every)}"] * bool(settings.every)
        when += [f"every {count(settings.steps, 'step')}"] * bool(settings.steps)
        where = f"in {state.folder}" if state.folder else "in memory only"
        lines = [f"Keeping `{'`, `'.join(settings.names)}` {' and '.join(when)}, {where}."]
        if state.note:
            lines.append(
                f"Warning: {state.note}, so they end with the job. Pass dir= a shared folder."
            )
    if state.newest:
        lines.append(f"%spmd_resume would load the snapshot of {describe_snapshot(state.newest)}.")
    if state.problem:
        lines.append(f"Warning: {state.problem}")
    return "\n".join(lines)
