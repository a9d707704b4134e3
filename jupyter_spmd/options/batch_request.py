"""What the user asked of a batch job: an allocation's options, and a few of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..protocol.batch_records import Launcher
from ..protocol.errors import SpmdError
from . import request, values
from .profiles import Warn, with_profile
from .request import Option, Request, make_request

MAGIC = "%spmd_submit"
REQUEUE_AHEAD_S = 10  # of the time limit

_DEFAULT_REQUEUES = 5
_DEFAULT_WARN_S = 120
_FOR_ALLOCATIONS = ("job", "linger", "hosts", "scheduler")
_SHOWN = ("nodes", "gpus", "procs", "time", "partition", "cwd")
_SIGNALS = {"10": "USR1", "12": "USR2", "15": "TERM"}
_SIGNAL_FLAG = re.compile(r"(?:[RB]{1,2}:)?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", re.IGNORECASE)


def _requeues(text: str) -> int:
    if text.strip().lower() in ("true", "yes", "on", "false", "no", "off"):
        return _DEFAULT_REQUEUES * values.switch(text)
    return values.whole_number(0, 1000)(text)


def _warning_time(text: str) -> int:
    # A bare number means minutes in time=, and seconds in SLURM's --signal.
    if text.strip().isdecimal() or (seconds := values.seconds(text)) < 2 * REQUEUE_AHEAD_S:
        raise ValueError(f"a time with its unit, such as 5m, and at least {2 * REQUEUE_AHEAD_S}s")
    return seconds


_OWN = {
    "launcher": Option(
        "torchrun (the default), or srun for one task per rank.", values.one_of("torchrun", "srun")
    ),
    "requeue": Option(
        f"How often it may go back to the queue (default {_DEFAULT_REQUEUES}).", _requeues
    ),
    "warn": Option("How long before the time limit SIGUSR1 comes (default 2m).", _warning_time),
}
OPTIONS = {
    **_OWN,
    **{name: option for name, option in request.OPTIONS.items() if name not in _FOR_ALLOCATIONS},
    "name": Option("A name to find or cancel it by, which a sweep's jobs can share."),
}


@dataclass(frozen=True)
class BatchRequest:
    request: Request
    launcher: Launcher
    requeue: int
    warn: int  # seconds
    signal: str
    typed: frozenset[str]
    inherited: tuple[str, ...]  # the options that came from the kernel's allocation


def option_name(key: str) -> str:
    if (name := request.standard_name(key)) in (*_FOR_ALLOCATIONS, "from"):
        raise SpmdError(f"{name}= is for %allocate. A batch job is a new job that ends by itself.")
    return request.option_name(key, OPTIONS, MAGIC)


def make_batch_request(
    options: Mapping[str, Any], allocated: Request | None, warn: Warn
) -> BatchRequest:
    """`options` beat those that `allocated` was given, which beat the profile."""
    named = {
        key if key == "env" else option_name(key): value
        for key, value in options.items()
        if value is not None
    }
    own = {name: _OWN[name].parse(name, str(named.pop(name))) for name in _OWN if name in named}
    typed = make_request(named).typed
    inherited = inherit(typed, allocated)
    merged = {k: v for k, v in {**inherited, **typed}.items() if v or not inherited.get(k)}
    if typed.get("setup") and inherited.get("setup"):  # they add up, as a profile's does
        merged["setup"] = f"{inherited['setup']}\n{typed['setup']}"
    wanted = with_profile(make_request(merged), warn, without=(*_FOR_ALLOCATIONS, "name"))
    flags, signal, warn_s = _take_signal(wanted.sbatch)
    return BatchRequest(
        replace(wanted, sbatch=tuple(flag for flag in flags if flag != "--no-requeue")),
        Launcher(own.get("launcher", "torchrun")),
        own.get("requeue", _DEFAULT_REQUEUES * ("--no-requeue" not in flags)),
        own.get("warn", warn_s),
        signal,
        frozenset({*own, *typed}),
        tuple(
            f"{name}={text}" if name in _SHOWN else name
            for name, text in inherited.items()
            if name not in typed or (name == "setup" and typed[name])
        ),
    )


def inherit(typed: Mapping[str, str], allocated: Request | None) -> dict[str, str]:
    """The options of an allocation that carry over. One site's would only fail on another."""
    if not allocated or typed.get("host", allocated.host) != allocated.host:
        return {}
    profile = allocated.origin.name if allocated.origin else None
    if typed.get("profile", profile) != profile:
        return {}
    left = {*_FOR_ALLOCATIONS, "name", "dry_run", *["procs"] * ("gpus" in typed)}
    return {name: text for name, text in allocated.typed.items() if name not in left}


def _take_signal(flags: tuple[str, ...]) -> tuple[list[str], str, int]:
    """The job script sends what `--signal` asks for, since it has to know who was warned."""
    others, signal, seconds = [], "USR1", _DEFAULT_WARN_S
    words = iter(flags)
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag != "--signal":
            others.append(word)
            continue
        found = _SIGNAL_FLAG.fullmatch(value if has_value else next(words, ""))
        signal = _SIGNALS.get(found[1], found[1].upper()) if found else ""
        if not found or signal not in _SIGNALS.values():
            raise SpmdError(
                "A batch job's --signal takes USR1, USR2 or TERM, as in --signal=USR1@300."
            )
        seconds = max(int(found[2] or 60), 2 * REQUEUE_AHEAD_S)
    return others, signal, seconds
