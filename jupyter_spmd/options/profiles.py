"""Finding the user's and the project's spmd.toml, and filling in a request from a profile."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..protocol.errors import SpmdError
from ..protocol.expansion import expand
from . import values
from .profile_file import NO_PROFILE, ProfileFile, nearest, read_profile_file
from .request import ENV_PREFIX, FOR_THE_QUEUE, PLACE_OPTIONS, Origin, Request, make_request

FILE_NAME = "spmd.toml"
FILES_VARIABLE = "JUPYTER_SPMD_CONFIG"

_ADD_UP = {"setup": "\n", "sbatch": " ", "srun": " ", "mounts": ","}
_HOSTS = ("host", "hosts")
SHAPE = ("nodes", "gpus", "procs", "cpus")

Warn = Callable[[str], None]


def with_profile(
    request: Request, warn: Warn, place_only: bool = False, without: Collection[str] = ()
) -> Request:
    """The request as it will be made. What was typed beats the profile.

    With `place_only`, the profile gives no more than where to look for allocations. It gives
    none of the options in `without`.
    """
    typed = request.typed
    files = [] if _is_none(request.profile) else _read_files(warn)
    name = _chosen(request, files, warn)
    if not (place_only or request.profile):
        _tell_of_unused(name, request, files, warn)
    sources = [file for file in files if name in file.profiles]
    settings: dict[str, str] = {}
    for file in sources:
        settings = overlay(settings, file.profiles[str(name)])
    paths = tuple(str(file.path) for file in sources)
    origin = Origin(name, paths, make_request(settings).fingerprint()) if name else None
    _check_taken_back(typed, settings)
    settings = {key: text for key, text in settings.items() if key not in without}
    if place_only:
        settings = {key: text for key, text in settings.items() if key in (*PLACE_OPTIONS, "hosts")}
    # A job that is held already has its shape and its place in the queue.
    if typed.get("job", settings.get("job")):
        unused = FOR_THE_QUEUE + SHAPE * ("job" in typed)
        settings = {key: text for key, text in settings.items() if key not in unused}
    if typed.get("hosts"):
        settings.pop("nodes", None)
    if not typed.get("container", settings.get("container")):
        settings.pop("mounts", None)
    merged = make_request(overlay(settings, typed))
    return replace(merged, job=_job_id(merged.job), typed=typed, origin=origin)


def user_files() -> list[Path]:
    """Where the user's file may be. The first that exists counts."""
    home = Path.home()
    folders = [os.environ.get("XDG_CONFIG_HOME") or home / ".config"]
    if sys.platform == "darwin":
        folders.append(home / "Library" / "Application Support")
    if sys.platform == "win32":
        folders.append(os.environ.get("APPDATA") or home / "AppData" / "Roaming")
    return [Path(folder, "jupyter_spmd", FILE_NAME) for folder in folders]


def _read_files(warn: Warn) -> list[ProfileFile]:
    """The weakest first."""
    if (listed := os.environ.get(FILES_VARIABLE)) is not None:
        return [read_profile_file(Path(path)) for path in listed.split(os.pathsep) if path]
    files = [read_profile_file(path) for path in filter(os.path.isfile, user_files())][:1]
    trusted = {_real(path) for file in files for path in file.trust}
    for path in _project_files():
        if files and _real(path) == _real(files[0].path):
            continue
        # It can run commands as the user, and anybody can leave one in a folder such as /tmp.
        if (doubt := _doubt(path)) and not {path, path.parent} & trusted:
            warn(
                f"Warning: {path} was ignored, because {doubt}. To use it, put "
                f"trust = ['{path}'] at the top of {files[0].path if files else user_files()[0]}."
            )
            continue
        return [*files, read_profile_file(path)]
    return files


def _real(path: Path) -> Path:
    """A link's own place is kept: who may use a file depends on where it was found."""
    path = Path(os.path.expanduser(path))
    if path.name == FILE_NAME:
        return Path(os.path.realpath(path.parent), FILE_NAME)
    return Path(os.path.realpath(path))


def _project_files() -> Iterator[Path]:
    try:
        here = Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return
    yield from filter(os.path.isfile, (folder / FILE_NAME for folder in (here, *here.parents)))


def _doubt(path: Path) -> str | None:
    if sys.platform == "win32":
        return None
    if {path.lstat().st_uid, path.stat().st_uid} - {0, os.getuid()}:
        return "it belongs to another user"
    return "anybody can write to it" if path.stat().st_mode & stat.S_IWOTH else None


def _is_none(name: str | None) -> bool:
    return name is not None and name.lower() == NO_PROFILE


def _chosen(request: Request, files: list[ProfileFile], warn: Warn) -> str | None:
    known = list(dict.fromkeys(name for file in files for name in file.profiles))
    if request.profile:
        return None if _is_none(request.profile) else _known(request.profile, known, files, "")
    name = "default" if "default" in known else None
    if naming := [file for file in files if file.default is not None]:
        wanted, where = naming[-1].default, f"{naming[-1].path} names it as the default. "
        name = _known(wanted, known, files, where) if wanted and not _is_none(wanted) else None
    if name is None or request.host is None:
        return name
    profiles = [file.profiles.get(name, {}) for file in files]
    hosts = [each[key].split(",")[0] for each in profiles for key in _HOSTS if key in each]
    if not hosts or hosts[-1].strip().lower() in ("", request.host.lower()):
        return name
    # One site's modules and folders would only fail on another.
    if request.host.lower() != "local":
        warn(
            f"The default profile is for host={hosts[-1]}, so it is not used here. "
            f"Pass profile={name} to use it all the same."
        )
    return None


def _tell_of_unused(
    name: str | None, request: Request, files: list[ProfileFile], warn: Warn
) -> None:
    if (request.host or "").lower() == "local" or not files:
        return
    says_nothing = all(file.default is None and "default" not in file.profiles for file in files)
    if says_nothing and (known := [each for file in files for each in file.profiles]):
        warn(
            f"No profile is used, since {files[-1].path} names no default. Pass "
            f'profile={known[-1]} or profile=none, or put default = "{known[-1]}" at its top.'
        )
    elif (
        name not in (None, "default")
        and files[-1].default is None
        and "default" in files[-1].profiles
    ):
        warn(
            f"[profiles.default] in {files[-1].path} is not used, since your default is "
            f"{name}. To add to that one, call it [profiles.{name}]."
        )


def _known(name: str, known: list[str], files: list[ProfileFile], where: str) -> str:
    if name in known:
        return name
    if not files:
        raise SpmdError(
            f"There is no profile {name[:40]!r}, as no {FILE_NAME} is in use. Write one in the "
            f"notebook's folder or above it, or at {user_files()[0]}."
        )
    paths = " or ".join(str(file.path) for file in files)
    hint = nearest(name, known, "profiles") if known else f"Add [profiles.{name[:40]}]."
    raise SpmdError(f"There is no profile {name[:40]!r} in {paths}. {where}{hint}")


def overlay(below: Mapping[str, str], above: Mapping[str, str]) -> dict[str, str]:
    merged = dict(below)
    for name, text in above.items():
        if not text and not name.startswith(ENV_PREFIX):
            merged.pop(name, None)
        elif name in _HOSTS:  # either takes the place of the other
            merged = {key: old for key, old in merged.items() if key in above or key not in _HOSTS}
            merged[name] = text
        elif name in _ADD_UP and name in merged:
            merged[name] = merged[name].rstrip() + _ADD_UP[name] + text.lstrip("\n")
        else:
            merged[name] = text
    return merged


def _check_taken_back(typed: Mapping[str, str], settings: Mapping[str, str]) -> None:
    for name, text in typed.items():
        if not (text or name in settings or name in _ADD_UP or name.startswith(ENV_PREFIX)):
            raise SpmdError(
                f"{name}= is empty, and no profile sets it. Give it a value, or leave it out."
            )


def _job_id(text: str | None) -> str | None:
    """A variable here is the notebook's own: only Jupyter knows which job it runs in."""
    if text is None or values.JOB_ID.fullmatch(text):
        return text
    if not values.JOB_ID.fullmatch(job := expand(text, os.environ)):
        raise SpmdError(
            f"job={text} holds no job's id here. SLURM_JOB_ID is set only where Jupyter itself "
            "runs inside a job; elsewhere, give the number that `squeue --me` shows."
        )
    return job
