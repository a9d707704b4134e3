"""The node's end of `%spmd_sync`."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from ....protocol.errors import SpmdError
from ....protocol.streams import SyncFolder
from ....transfer import atomic_files
from ....transfer.file_copy import (
    Conversation,
    Entry,
    EntryKind,
    FileFollows,
    FileListing,
    FilesWanted,
    SyncChanges,
    SyncStep,
    SyncTarget,
    why,
)
from ....transfer.streams import Stream
from .backups import Backups


def store(
    request: SyncFolder,
    working_folder: Path,
    stream: Stream,
    on_change: Callable[[], None],
    backups: Backups,
) -> None:
    talk, ending = Conversation(stream), SyncStep()
    root = working_folder / request.folder
    is_home = os.path.realpath(os.path.expanduser("~")) == str(working_folder)
    nearest = next(folder for folder in (root, *root.parents) if folder.is_dir())
    with atomic_files.marker(nearest / atomic_files.marker_name(request.token, request.node)):
        talk.say(SyncStep())
        talk.hear(SyncStep)
        talk.say(_locate(request, root, nearest, is_home))
        message = talk.hear_any()  # by now, every node has looked
    try:
        if isinstance(message, FileListing):
            wanted = _choose(talk, root, message.entries)
            if request.source or is_home:  # where files belong to other projects
                ending = backups.keep(root, wanted)
            _receive(talk, root, wanted)
            backups.note(root, message.entries)
        elif isinstance(message, SyncChanges):
            _refresh(root, message.paths)
    finally:
        on_change()
    talk.say(ending)


def _locate(request: SyncFolder, root: Path, nearest: Path, is_home: bool) -> SyncTarget:
    def has_marker(folder: Path, node: int | None = None) -> bool:
        return os.path.exists(folder / atomic_files.marker_name(request.token, node))

    writer = next((node for node in range(request.node) if has_marker(nearest, node)), request.node)
    real = root.resolve()
    source = next(filter(has_marker, (real, *real.parents)), None)
    within = str(real.relative_to(source)) if source else None
    if request.source and not source and has_marker(Path(request.source)):
        source = Path(request.source)
    return SyncTarget(str(root), is_home, writer, within, str(source) if source else None)


def _choose(talk: Conversation, root: Path, entries: tuple[Entry, ...]) -> list[Entry]:
    _check_folders_are_apart(root, entries)
    wanted, kept = [], []
    for index, entry in enumerate(entries):
        if _differs(path := f"{root}/{entry.path}", entry):
            if entry.yields and os.path.lexists(path):
                kept.append(entry.path)
            else:
                wanted.append(index)
    talk.say(FilesWanted(tuple(wanted), tuple(kept)))
    return [entries[index] for index in wanted]


def _receive(talk: Conversation, root: Path, entries: list[Entry]) -> None:
    for entry in entries:
        try:
            _write(talk, root / entry.path, entry)
        except OSError as error:
            raise SpmdError(
                f"{root / entry.path} cannot be written ({why(error)}), so it and the files after "
                "it are as they were. Correct that, and run %spmd_sync again."
            ) from None


def _check_folders_are_apart(root: Path, entries: tuple[Entry, ...]) -> None:
    """Links here are followed, but two folders' files must not overwrite each other through one."""
    real = root.resolve()
    folders = {real / e.path for e in entries if e.kind is EntryKind.FOLDER}
    for link in filter(os.path.islink, folders):
        if (target := Path(os.path.realpath(link))) in folders:
            raise SpmdError(
                f"{link} is a link to {target}, and yours are two folders. A sync deletes nothing, "
                "so nothing was copied. Remove the link."
            )


def _differs(path: str, entry: Entry) -> bool:
    if entry.kind is EntryKind.LINK and os.path.islink(path):
        return os.readlink(path) != entry.version
    try:
        status = os.stat(path)
    except OSError:  # if it is not just missing, writing it will say so
        return True
    if (is_folder := stat.S_ISDIR(status.st_mode)) != (entry.kind is EntryKind.FOLDER):
        raise SpmdError(
            f"{path} is a {'folder' if is_folder else 'file'}, and yours is a {entry.kind.value}. "
            "A sync deletes nothing, so nothing was copied. Remove or rename one of them."
        )
    if entry.kind is not EntryKind.FILE:
        return not is_folder
    if not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
        return True
    if entry.mode is not None and (status.st_mode ^ entry.mode) & stat.S_IXUSR:
        return True
    try:
        return atomic_files.digest(path, status) != entry.version
    except OSError:
        return True


def _write(talk: Conversation, path: Path, entry: Entry) -> None:
    (path if entry.kind is EntryKind.FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
    if entry.kind is EntryKind.LINK:
        with atomic_files.replacing(path) as draft:
            draft.symlink_to(entry.version)
    elif entry.kind is EntryKind.FILE and not (follows := talk.hear(FileFollows)).problem:
        old = path.stat() if path.exists() else None
        with atomic_files.replacing(path) as draft:
            atomic_files.create(draft, talk.contents(follows), 0o600 if old else entry.mode)
            if old:
                draft.chmod(_mode_after(old.st_mode & 0o777, entry.mode))
                if path.suffix == ".py":
                    _make_newer(draft, old)


def _mode_after(old: int, sent: int | None) -> int:
    """Who may read it stays as it was set on the cluster."""
    if sent is None:
        return old
    return old | (old & 0o444) >> 2 if sent & stat.S_IXUSR else old & ~0o111


def _make_newer(draft: Path, old: os.stat_result) -> None:
    """Python would go on using a .pyc if the source's size and whole second were the same."""
    if draft.stat().st_mtime < (later := int(old.st_mtime) + 1):
        os.utime(draft, (later, later))


def _refresh(root: Path, paths: Iterable[str]) -> None:
    """NFS trusts its cache for up to a minute, except when a file or folder is opened."""
    changed = {root / part for path in map(Path, paths) for part in (path, *path.parents)}
    for path in sorted({root.parent, *changed}):
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
