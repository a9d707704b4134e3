"""Reading one spmd.toml. All of it is checked, so that a mistake shows before it matters."""

from __future__ import annotations

import datetime
import difflib
import re
import shlex
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocol.errors import SpmdError
from ..protocol.expansion import literal
from .request import ENV_PREFIX, OPTIONS, SHORT_FLAGS, make_request, standard_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
NO_PROFILE = "none"

_TOP_KEYS = ("version", "default", "trust", "profiles")
_KEYS = (*(name for name in OPTIONS if name not in ("profile", "dry_run")), "env")
_LIST_SEPARATORS = {"setup": "\n", "mounts": ",", "partition": ",", "hosts": ","}
_MISPLACED = {
    **dict.fromkeys(_TOP_KEYS, "It belongs at the top of the file, above the first [table]."),
    **dict.fromkeys(("module", "modules"), 'Write setup = "module load ...".'),
    **dict.fromkeys(("profile", "dry_run"), "It can only be given to %allocate itself."),
}
# In `sbatch`, these would beat the option on the line.
_HAVE_OPTIONS = {"gpus", "time", "partition", "account", "qos", "constraint", "cpus", "mem"}


@dataclass(frozen=True)
class ProfileFile:
    path: Path
    default: str | None
    trust: tuple[Path, ...]
    profiles: dict[str, dict[str, str]]  # each option as it would be typed


def read_profile_file(path: Path) -> ProfileFile:
    try:
        return _interpret(path, _parse(path))
    except SpmdError as error:
        if isinstance(error.__cause__, OSError):
            raise SpmdError(f"{path}: {error} Correct that, or pass profile=none.") from None
        raise SpmdError(f"{path}: {error} Until then, profile=none ignores the file.") from None


def nearest(word: str, known: Iterable[str], kind: str) -> str:
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {names[close[0]]}?"
    return f"The {kind} are {', '.join(names.values())}."


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpmdError(f"{error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise SpmdError("it is larger than the limit of 1 MiB. Move long set-up to a script.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SpmdError("it is not UTF-8 text. Save it as UTF-8.")
    try:
        return tomllib.loads(text, parse_float=str)  # 12.10 has to stay 12.10
    except RecursionError:
        raise SpmdError("its brackets are nested too deeply. Remove them.") from None
    except ValueError as error:
        raise SpmdError(f"it is not valid TOML: {error}. {_toml_hint(text, str(error))}") from None


def _toml_hint(text: str, error: str) -> str:
    """Quotes no line, as one may hold a token."""
    at = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    if re.search("[“”‘’\xa0]", line):
        return "That line has a typographic quote or a no-break space; type it again."
    if "\\" in line:
        return "Put text that has backslashes in single quotes."
    if re.match("Cannot (overwrite|declare)", error):
        return "A key or a table is given twice; keep one."
    return 'Each line is key = value, with text in quotes, as in time = "2h".'


def _interpret(path: Path, document: dict[str, Any]) -> ProfileFile:
    top: dict[str, Any] = {}
    for key, value in document.items():
        name = key.lower()
        _put(top, "profiles" if name == "profile" and isinstance(value, dict) else name, value)
    version = str(top.get("version", FORMAT_VERSION))
    if not re.fullmatch(r"[0-9]{1,9}", version):
        raise SpmdError(f"version takes a whole number. Write version = {FORMAT_VERSION}.")
    if int(version) > FORMAT_VERSION:
        raise SpmdError(f"version {version} is for a newer jupyter_spmd. Upgrade jupyter_spmd.")
    for key, value in top.items():
        if key not in _TOP_KEYS:
            raise SpmdError(f"there is no key {key[:40]!r} at the top. {_top_hint(key, value)}")
    default, trust, tables = top.get("default"), top.get("trust", []), top.get("profiles", {})
    trust = trust if isinstance(trust, list) else [trust]
    if not isinstance(default, str | None):
        raise SpmdError('default takes a profile\'s name, as in default = "mycluster".')
    if not all(isinstance(entry, str) and "\0" not in entry for entry in trust):
        raise SpmdError('trust takes paths, as in trust = ["/projects/lab/spmd.toml"].')
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise SpmdError("each profile is a table with a name. Start it with [profiles.NAME].")
    profiles = {}
    for name, table in tables.items():
        try:
            if name.lower() == NO_PROFILE:
                raise SpmdError(f"profile={NO_PROFILE} means no profile. Choose another name.")
            profiles[name] = _settings(table, path.parent)
        except SpmdError as error:
            raise SpmdError(f"in [profiles.{name}], {error}") from None
    return ProfileFile(path, default, tuple(map(Path, trust)), profiles)


def _top_hint(key: str, value: object) -> str:
    if key == "profile":
        return "Did you mean default?"
    if standard_name(key) in _KEYS:
        return "Options belong in a profile: put [profiles.default] above them."
    if isinstance(value, dict) and not difflib.get_close_matches(key, ["profiles"]):
        return f"For a profile, write [profiles.{key[:40]}]."
    return nearest(key, _TOP_KEYS, "keys")


def _settings(table: dict[str, Any], folder: Path) -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, value in _entries(table):
        _put(settings, name, _as_text(name, value))
    for word in make_request({name: text for name, text in settings.items() if text}).sbatch:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        option = standard_name(flag) if flag.startswith("--") else SHORT_FLAGS.get(flag)
        if option in _HAVE_OPTIONS and flag not in ("--gres", "--gpus"):
            raise SpmdError(f"sbatch has {flag}, which has a key of its own. Write {option} = ...")
    config = settings.get("ssh_config")
    if config and not config.startswith(("~", "$")) and not Path(config).is_absolute():
        settings["ssh_config"] = str(Path(literal(str(folder)), config))
    return settings


def _entries(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        name = standard_name(key)
        if name.startswith(ENV_PREFIX):
            yield ENV_PREFIX + key.partition(".")[2], value
        elif name == "env":
            if not isinstance(value, dict):
                raise SpmdError('env is a table. Write env.NAME = "value".')
            if stray := next((variable for variable in value if variable in _KEYS), None):
                raise SpmdError(
                    f"{stray} is under env, where it would be a variable and not the option. "
                    "Move it above the env table."
                )
            yield from ((ENV_PREFIX + variable, each) for variable, each in value.items())
        elif name in _KEYS:
            yield name, value
        else:
            hint = _MISPLACED.get(name) or nearest(name, _KEYS, "keys")
            if isinstance(value, dict) and hint.startswith("The keys"):
                hint = 'A name with a dot needs quotes, as in [profiles."login.example.org"].'
            raise SpmdError(f"there is no key {key[:40]!r}. {hint}")


def _as_text(name: str, value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        items = list(map(str, value))
        if name in _LIST_SEPARATORS:
            return _LIST_SEPARATORS[name].join(items)
        if name in ("sbatch", "srun"):  # "--reservation lab" is two words, and "--comment=a b" one
            split = (i.split(None, 1) if re.match(r"-[\w-]+\s", i) else [i] for i in items)
            return shlex.join(word for words in split for word in words)
        if name == "wrap":
            return shlex.join(items)
    if isinstance(value, bool) and name.startswith(ENV_PREFIX):
        return str(value).lower()
    if isinstance(value, bool | list | dict):
        raise SpmdError(f'{name} takes one value, as in {name} = "...".')
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return textwrap.dedent(str(value)) if name == "setup" else str(value)


def _put(table: dict[str, Any], name: str, value: object) -> None:
    if table.setdefault(name, value) != value:
        raise SpmdError(f"{name} is given twice, in different spellings. Keep one.")
