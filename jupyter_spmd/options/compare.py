"""Whether a request is for an allocation that is held, and how it differs. Pure functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..protocol.records import Record
from .request import ENV_PREFIX, OPTIONS, PLACE_OPTIONS, Request
from .values import Gpus

NAMED = "name "  # how the owner of an allocation with a name begins


def is_job(record: Record, job: str) -> bool:
    """A task of an array has two ids, and an id may or may not be given with its cluster."""
    return job in (record.job, record.job.partition(";")[0], record.options.get("job"))


def differences(record: Record, found_by: Request, request: Request) -> list[str]:
    """`found_by` is the request that led to the allocation, which says where that is."""
    had = record.options | _places(found_by)
    had["name"] = record.owner.removeprefix(NAMED) if record.owner.startswith(NAMED) else ""
    if request.job:
        had["job"] = request.job if is_job(record, request.job) else record.job
        shape = {"nodes": record.nodes, "gpus": Gpus(record.gpus)}
        request = replace(request, **{k: v for k, v in shape.items() if k not in request.typed})  # type: ignore[arg-type]
    asked = request.fingerprint() | _places(request)
    asked |= {"name": request.name or "", "job": request.job or ""}
    typed = {name for name, text in request.typed.items() if text.strip()}
    only_locates = all(name in OPTIONS and OPTIONS[name].locates for name in typed)
    asked = {name: request.typed[name] for name in typed & had.keys()} | asked  # as the default
    if request.job:
        return _compare(had, asked, typed | {"job"})
    if "name" in typed and only_locates:  # a name alone re-attaches
        return _compare(had, asked, typed)
    return _compare(had, asked, had.keys() | asked.keys())


def profile_edits(record: Record, request: Request) -> list[str]:
    """What has changed in the allocation's profile since it was made."""
    if not request.origin or request.origin.name != record.profile:
        return []
    had, has = record.profile_options, request.origin.options
    return _compare(had, has, had.keys() | has.keys(), "it had {} and now has {}")


def _places(request: Request) -> dict[str, str]:
    return {name: getattr(request, name) or "" for name in PLACE_OPTIONS}


def _compare(
    had: Mapping[str, str],
    asked: Mapping[str, str],
    names: Iterable[str],
    wording: str = "it has {} where this has {}",
) -> list[str]:
    return [
        f"{name} differs"  # only their digests are kept
        if name == "setup" or name.startswith(ENV_PREFIX)
        else wording.format(_setting(name, had), _setting(name, asked))
        for name in sorted(names)
        if had.get(name, "") != asked.get(name, "")
    ]


def _setting(name: str, options: Mapping[str, str]) -> str:
    return f"{name}={options[name]}" if options.get(name) else f"no {name}="
