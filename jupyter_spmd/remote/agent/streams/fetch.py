"""The node's end of `%spmd_fetch`."""

from __future__ import annotations

import contextlib
import glob
import os
import socket
import stat
from collections.abc import Mapping
from dataclasses import dataclass

from ....protocol.errors import SpmdError
from ....protocol.expansion import expand
from ....transfer import atomic_files
from ....transfer.file_copy import Conversation, Entry, EntryKind, FileListing, FilesWanted, why
from ....transfer.streams import Stream

MAX_FETCH_ENTRIES = 100_000


@dataclass(frozen=True)
class Viewpoint:
    """What a path means to a rank."""

    env: Mapping[str, str]
    pid: int | None

    @property
    def folder(self) -> str:
        with contextlib.suppress(OSError):  # it has died, or this is not Linux
            return os.readlink(f"/proc/{self.pid}/cwd")
        return os.getcwd()


class _Variables(dict[str, str]):
    """Left to expand to nothing, `$RESULTS/` would be the whole machine."""

    def get(self, name: str, _: object = None) -> str:
        if not (value := super().get(name)):
            raise SpmdError(
                f"${name} was not set when the ranks started. Write the path out, "
                "or put it in single quotes if the $ is part of the name."
            )
        return value


def offer(template: str, viewpoint: Viewpoint, stream: Stream) -> None:
    path, folder = expand(template, _Variables(viewpoint.env)), viewpoint.folder
    source = os.path.join(folder, path)
    is_pattern = glob.escape(path) != path and not os.path.lexists(source)
    matches = sorted(glob.glob(path, root_dir=folder, recursive=True)) if is_pattern else [path]
    if not matches:
        raise SpmdError(f"nothing matches {source}.")
    survey = _Survey()
    # Matches keep what tells them apart: `runs/*/log` gives `a/log` and `b/log`.
    base = _before_wildcards(path)
    for match in matches:
        found = os.path.join(folder, match)
        name = os.path.relpath(match, base) if is_pattern else _name_of(found)
        if name != os.curdir:
            survey.add_named(found, name, must_exist=not is_pattern)
    talk = Conversation(stream)
    entries, paths = tuple(survey.entries.values()), list(survey.entries)
    talk.say(FileListing(entries, os.path.normpath(source), is_pattern, tuple(survey.left_out)))
    for index in talk.hear(FilesWanted).indexes:
        talk.add_file(paths[index])
    talk.flush()


def _before_wildcards(pattern: str) -> str:
    while glob.escape(pattern) != pattern:
        pattern = os.path.dirname(pattern)
    return pattern or os.curdir


def _name_of(path: str) -> str:
    if not (name := os.path.basename(os.path.normpath(path))):
        raise SpmdError(f"{path} is the whole machine. Name a file or folder in it.")
    return name


class _Survey:
    """Collects the entries that one fetch offers."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by path
        self.left_out: list[str] = []
        self._host = socket.gethostname()

    def add_named(self, path: str, name: str, must_exist: bool) -> None:
        """What the user named is followed, even if it is a link to a folder."""
        try:
            problem = self._add(path, name, os.stat(path))
        except OSError as error:
            problem = why(error)
            if must_exist and isinstance(error, FileNotFoundError):
                raise SpmdError(
                    f"there is no {path}. If it is on another node's own disk, add rank=N."
                ) from None
        if problem and must_exist:
            raise SpmdError(f"{path} cannot be fetched ({problem}).")
        if problem:
            self.left_out.append(f"{name} ({problem})")

    def _add(self, path: str, name: str, status: os.stat_result) -> str:
        """Returns why it was left out, if it was."""
        if (path := path.rstrip("/")) in self.entries:  # `**` matches a folder and its contents
            return ""
        if len(self.entries) >= MAX_FETCH_ENTRIES:
            raise SpmdError(
                f"that is more than the {MAX_FETCH_ENTRIES:,} files and folders that one fetch "
                "takes. Fetch a part, or pack it with tar first."
            )
        if stat.S_ISREG(status.st_mode):
            # With no host, it tells the notebook that an equal stamp proves nothing.
            host = self._host if atomic_files.is_settled(status) else ""
            version = f"{atomic_files.stamp(status)}:{host}"
            self.entries[path] = Entry(
                name, EntryKind.FILE, status.st_size, status.st_mode & 0o777, version
            )
        elif stat.S_ISDIR(status.st_mode):
            children = sorted(os.listdir(path))
            self.entries[path] = Entry(name, EntryKind.FOLDER)
            for child in children:
                if not child.startswith(atomic_files.TEMPORARY):
                    self._add_child(f"{path}/{child}", f"{name}/{child}")
        else:
            return "neither a file nor a folder"
        return ""

    def _add_child(self, path: str, name: str) -> None:
        try:
            status = os.stat(path)
            is_detour = stat.S_ISDIR(status.st_mode) and os.path.islink(path)
            problem = "a link to a folder" if is_detour else self._add(path, name, status)
        except OSError as error:
            problem = why(error)
        if problem:
            self.left_out.append(f"{name} ({problem})")
