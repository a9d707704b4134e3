"""Deciding which code a batch job runs, and pointing its command at a snapshot of it."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...jobs.batch.cluster_snapshot import (
    SETTINGS,
    SETTINGS_WORDS,
    ClusterCode,
    copy_code,
    find_code,
)
from ...jobs.batch.submit import Command
from ...jobs.site import Site
from ...options.request import Request
from ...output.wording import count
from ...protocol import batch_records
from ...protocol.errors import SpmdError
from ...protocol.expansion import expand, literal
from ..ui.progress import ProgressLine, some
from .code_snapshot import Snapshot

_IN_SNAPSHOT = f"${{{batch_records.FOLDER_VARIABLE}}}/{batch_records.CODE}/"
_SAYS_SETTINGS = re.compile("|".join(SETTINGS_WORDS), re.IGNORECASE)
_SAYS_RESULT = re.compile(r"(?<![a-z])(o|out|output|save|log|results?|dest|dump|resume)(?![a-z])")


@dataclass(frozen=True)
class Frozen:
    command: Command
    notes: tuple[str, ...]
    install: Callable[[str], None]  # puts the snapshot in a folder on the cluster


class _OnCluster:
    """A snapshot of code that is not on this machine."""

    def __init__(self, site: Site, code: ClusterCode) -> None:
        self._site, self._code = site, code
        self.root, self.script = code.root, code.script

    def name_of(self, path: str) -> str:
        name = posixpath.relpath(posixpath.join(self._code.cwd, path), self.root)
        return name if name in self._code.files else ""

    def install(self, site: Site, folder: str, progress: ProgressLine) -> None:
        copy_code(site, self._code, folder)

    def notes(self) -> Iterator[str]:
        files = count(len(self._code.files), "file")
        yield f"Snapshot: {files} of code and settings in {self.root} on {self._site.name}"


def freeze(site: Site, request: Request, typed: Command, progress: ProgressLine) -> Frozen:
    if not (snapshot := _choose(site, request, typed.script, typed.is_module)):
        note = f"No snapshot: the job runs the script as it then is on {site.name}."
        return Frozen(typed, (note,), lambda _: None)
    arguments, named, unfrozen = [], [], []
    for before, argument in zip(("", *typed.arguments), typed.arguments, strict=False):
        flag, equals, value = argument.rpartition("=")
        is_plain = literal(path := expand(value, {})) == value
        name = snapshot.name_of(path) if path and is_plain else ""
        label = flag or before * before.startswith("-")
        is_result = _SAYS_RESULT.search(label) and not _SAYS_SETTINGS.search(label)
        if name.endswith((*SETTINGS, ".json")) and not is_result:
            named.append(name)
            argument = flag + equals + _IN_SNAPSHOT + literal(name)
        elif is_plain and not is_result and isinstance(snapshot, Snapshot):
            unfrozen += [path] * (os.path.isfile(path) and not os.path.isabs(path))
        arguments.append(argument)
    script = typed.script if typed.is_module else _IN_SNAPSHOT + literal(snapshot.script)
    notes = [f"Arguments that now name the snapshot's copy: {some(sorted({*named}))}"] * bool(named)
    if unfrozen:
        notes.append(
            f"Warning: the job reads {some(unfrozen)} from its working folder on {site.name}, as "
            "that then is, and not from the snapshot."
        )
    if isinstance(snapshot, Snapshot) and (stale := {*snapshot.stale(site, request)} - {*named}):
        notes.append(
            f"Warning: the working folder on {site.name} has other versions of "
            f"{some(sorted(stale))}, which a relative path in the code would open."
        )
    return Frozen(
        Command(typed.title, script, typed.is_module, tuple(arguments), str(snapshot.root)),
        (*snapshot.notes(), *notes),
        lambda folder: snapshot.install(site, folder, progress),
    )


def as_typed(script: str, is_module: bool, arguments: Sequence[str]) -> Command:
    words = (
        word if re.fullmatch(r"[\w@%+=:,./${}~-]+", word) else shlex.quote(word)
        for word in (script, *arguments)
    )
    title = ("-m " if is_module else "") + " ".join(words)
    return Command(title, script, is_module, tuple(arguments), "")


def _choose(
    site: Site, request: Request, script: str, is_module: bool
) -> Snapshot | _OnCluster | None:
    """What is beside the notebook comes first, as the cluster's may be a stale copy."""
    excluded = {Path(site.state_dir).resolve()}
    if file := None if is_module else _local_script(script):
        return Snapshot(file, excluded)
    if is_module and _is_local_module(script):
        return Snapshot(None, excluded)
    if code := find_code(site, request, os.getcwd(), script, is_module):
        return _OnCluster(site, code)
    return Snapshot(None, excluded) if is_module else None  # an installed one may read settings


def _is_local_module(name: str) -> bool:
    if not all(part.replace("-", "_").isidentifier() for part in name.split(".")) or name.endswith(
        ".py"
    ):
        raise SpmdError(f"-m takes a module's name, such as pkg.train, not {name[:80]!r}.")
    path = name.replace(".", "/")
    return os.path.isfile(f"{path}.py") or os.path.isfile(f"{path}/__main__.py")


def _local_script(template: str) -> Path | None:
    text = expand(template, {"HOME": str(Path.home()), **os.environ})
    if text.endswith((".ipynb", ".sh", ".sbatch", ".slurm")):
        raise SpmdError(
            f"{text[-80:]} is not a Python script. Name the .py file that torchrun would run; "
            "shell lines go in setup=."
        )
    if os.path.isdir(text):
        raise SpmdError(f"{text} is a folder. Name a script in it, or a package with -m.")
    return Path(text).resolve() if os.path.isfile(text) else None
