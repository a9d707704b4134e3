"""Copying files back from a node."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ...output.wording import count, precise_size
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.streams import FetchPath
from ...transfer import atomic_files
from ...transfer.file_copy import (
    Conversation,
    Entry,
    EntryKind,
    FileFollows,
    FileListing,
    FilesWanted,
    why,
)
from ..connection.streams import NodeStreams
from ..ui.progress import ProgressLine, some
from .fetched_index import Fetched
from .safe_paths import Landing, local_parts, refusal

_GROWING_S = 60

_folders: set[tuple[str, Path]] = set()  # originals and their copies


def local_path(text: str) -> Path:
    if "\0" in text:
        raise SpmdError("A path cannot hold a NUL character.")
    return Path(os.path.expanduser(text)).absolute()


def fetch(node_streams: NodeStreams, path: str, dest: str, rank: int, quiet: bool) -> Path:
    if not path or "\0" in path:
        raise SpmdError(f"{path!r} is not a path. Name a file or folder to fetch.")
    with ProgressLine(node_streams.link.ui, quiet) as progress:
        try:
            with node_streams.connected() as dispatcher:
                node = rank // node_streams.link.procs
                with dispatcher.open(FetchPath(node=node, path=path, rank=rank)) as stream:
                    talk = Conversation(stream, progress.advance)
                    return receive(talk, path, dest, node_streams.link.nodes[node].name, progress)
        except KeyboardInterrupt:
            raise Interrupted(
                "The files that had arrived are whole. The same %spmd_fetch copies the rest."
            ) from None
        except OSError as error:
            raise SpmdError(f"{error.filename or dest} cannot be used ({why(error)}).") from None


def receive(talk: Conversation, asked: str, dest: str, node: str, progress: ProgressLine) -> Path:
    listing = talk.hear(FileListing)
    copy, places = _plan(listing, asked, dest)
    files = [n for n, entry in enumerate(listing.entries) if entry.kind is EntryKind.FILE]
    fetched = Fetched()
    wanted = [n for n in files if _is_needed(places[n], listing.entries[n], fetched)]
    kept = set[int]()
    if listing.is_pattern or listing.entries[0].kind is EntryKind.FOLDER:
        kept = {n for n in wanted if _is_newer_work(places[n], listing.entries[n], fetched)}
        wanted = [n for n in wanted if n not in kept]
    _check_room(copy, total := sum(listing.entries[n].size for n in wanted))
    for entry, place in zip(listing.entries, places, strict=True):
        folder = place if entry.kind is EntryKind.FOLDER else place.parent
        folder.mkdir(parents=True, exist_ok=True)
    _folders.add((listing.source, copy))
    talk.say(FilesWanted(tuple(wanted)))
    progress.begin(f"Fetching from {node}", total)
    unread = []
    try:
        for n in wanted:
            if (follows := talk.hear(FileFollows)).problem:
                unread.append(f"{listing.entries[n].path} ({follows.problem})")
            else:
                _write(talk, follows, places[n], listing.entries[n], fetched)
    finally:
        fetched.save()
    if unread:
        raise SpmdError(
            f"{node} could not read {some(unread)}. "
            f"{count(len(wanted) - len(unread), 'other file')} arrived in {copy}."
        )
    origin = f"{listing.source} on {node}"
    lines = _report(listing, origin, copy, len(files) - len(kept), len(wanted), total)
    progress.result = "\n".join(lines)
    if kept:
        names = some([listing.entries[n].path for n in sorted(kept)])
        progress.result += f"\nKept, as yours is newer (fetch one by name to replace it): {names}"
    return copy


def _plan(listing: FileListing, asked: str, dest: str) -> tuple[Path, list[Path]]:
    """The copy, or the folder that a pattern's matches go in, and each entry's place."""
    _check_names(listing, asked)
    named, entries = local_path(dest), listing.entries
    names = [local_parts(entry.path) for entry in entries]
    if listing.is_pattern:
        landing, copy = Landing(named), named.resolve()
    elif _goes_inside(listing, dest, named):
        landing, copy = Landing(named), named.resolve() / names[0][0]
    elif entries[0].kind is EntryKind.FOLDER:
        landing, copy, names = Landing(named), named.resolve(), [parts[1:] for parts in names]
    else:
        landing, copy = Landing(named.parent), named.parent.resolve() / named.name
        names = [[named.name]]
    places = []
    for entry, parts in zip(entries, names, strict=True):
        places.append(place := landing.place(parts, is_folder := entry.kind is EntryKind.FOLDER))
        if place.exists() and place.is_dir() != is_folder:
            raise SpmdError(
                f"Nothing was fetched: {place} is in the way of a {entry.kind.value} of that name. "
                "Remove it, or give another destination."
            )
    return copy, places


def _check_names(listing: FileListing, asked: str) -> None:
    """Or a node that was asked for a plot could answer with `.bashrc`."""
    last = posixpath.basename(posixpath.normpath(asked))
    # Only the node knows what these come to.
    is_known = "$" not in last and last not in (".", "..", "~")
    if listing.is_pattern:
        parts = asked.rstrip("/").split("/")
        first = next((part for part in parts if set(part) & set("*?[")), None)
        for entry in listing.entries:
            if first is None or not ("$" in first or _matches(entry.path.split("/")[0], first)):
                raise refusal(entry.path)
        return
    if not listing.entries:
        raise refusal("")
    top, *others = listing.entries
    if "/" in top.path or (is_known and top.path != last):
        raise refusal(top.path)
    for entry in others:
        if top.kind is not EntryKind.FOLDER or not entry.path.startswith(f"{top.path}/"):
            raise refusal(entry.path)


def _matches(name: str, pattern: str) -> bool:
    is_hidden = name.startswith(".") and not pattern.startswith((".", "**"))
    return fnmatchcase(name, pattern) and not is_hidden


def _goes_inside(listing: FileListing, dest: str, named: Path) -> bool:
    """As with `cp -r`, except that running the cell again does not nest a folder in its copy."""
    if os.path.basename(dest) in ("", ".", "..", "~"):
        return True
    top = listing.entries[0]
    is_copy = top.path == named.name or (listing.source, named.resolve()) in _folders
    return named.is_dir() and not (top.kind is EntryKind.FOLDER and is_copy)


def _is_needed(place: Path, entry: Entry, fetched: Fetched) -> bool:
    try:
        status = place.stat()
    except OSError:
        return True
    # Replacing the original itself would cut it off from a rank that is still writing to it.
    inode, _, modified, _, host = entry.version.split(":", 4)
    is_growing = time.time() - status.st_mtime < _GROWING_S and status.st_size >= entry.size
    if str(status.st_ino) == inode and (str(status.st_mtime_ns) == modified or is_growing):
        return False
    return not (host and fetched.original_of(place, status) == entry.version)


def _is_newer_work(place: Path, entry: Entry, fetched: Fetched) -> bool:
    """As is code that has been edited since it was synced, and the notebook itself."""
    if place.is_symlink() or not place.exists():
        return False
    status, modified = place.stat(), int(entry.version.split(":")[2])
    return status.st_mtime_ns > modified and not fetched.original_of(place, status)


def _check_room(copy: Path, needed: int) -> None:
    folder = next(each for each in (copy, *copy.parents) if each.is_dir())
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        if usage.total and needed > usage.free:  # some mounts report no size at all
            raise SpmdError(
                f"Nothing was fetched: that is {precise_size(needed)}, and {folder} has "
                f"{precise_size(usage.free)} free. Make room, or give another destination."
            )


def _write(
    talk: Conversation, follows: FileFollows, place: Path, entry: Entry, fetched: Fetched
) -> None:
    try:
        with atomic_files.replacing(place) as draft:
            atomic_files.create(draft, talk.contents(follows), entry.mode)
        fetched.note(place, entry.version)
    except OSError as error:
        raise SpmdError(
            f"{place} cannot be written ({why(error)}), and is as it was. "
            "Correct that, and fetch again for the rest."
        ) from None


def _report(
    listing: FileListing, origin: str, copy: Path, files: int, fetched: int, total: int
) -> Iterator[str]:
    if fetched or not files:
        same = f" {files - fetched:,} more had not changed." if fetched < files else ""
        what = f"{count(fetched, 'file')} ({precise_size(total)})"
        yield f"Fetched {what} from {origin} to {copy}.{same}"
    else:
        yield f"Nothing to fetch: {copy} is up to date with {origin}."
    if listing.left_out:
        yield f"Left out: {some(listing.left_out)}"
