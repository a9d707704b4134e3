"""Making sure that a script which is beside the notebook is the one that the ranks run.

Where they see the notebook's folder, it runs in place. Elsewhere, this is a sync of code and
settings alone: data and results are copied only when the user asks.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ...protocol.errors import Interrupted, SpmdError
from ...protocol.expansion import expand, literal
from ...protocol.streams import SyncFolder
from ...protocol.work import Script
from ...transfer import atomic_files
from ...transfer.file_copy import Entry, EntryKind
from ..connection.streams import NodeStreams
from ..ui.progress import ProgressLine, some
from . import sync
from .selection import Project

MAX_FILES_SEEN = 200_000
_CODE = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_MAX_JSON_BYTES = 2**20  # a larger one is data


def send_code(node_streams: NodeStreams, script: Script, quiet: bool) -> Script:
    """Returns the script as the ranks will find it."""
    here = Path.cwd().resolve()
    file, settings = _local_file(script, here), _named_settings(script, here)
    edited, removed = _since_synced(node_streams.synced)
    if removed:
        gone = some([os.path.relpath(path, here) for path in removed])
        print(f"Warning: gone from here, but still on the cluster, where it can run: {gone}")
    if not (file or settings):
        return script
    source = Path(os.path.commonpath([here, file or here]))  # as in `../train.py`
    request = SyncFolder(node=0, folder=".", token="", source=str(source))
    with ProgressLine(node_streams.link.ui, quiet) as progress:
        try:
            with sync.meeting(node_streams, source, request, progress) as nodes:
                copy = _CodeSync(node_streams, source, nodes, progress)
                copy.send({*settings, *edited, *filter(None, [file])}, bool(file))
        except KeyboardInterrupt:
            raise Interrupted("The script was not run.") from None
    beside_notebook = here.relative_to(source).as_posix()
    if not file or all(node.target.within_source == beside_notebook for node in nodes):
        return script
    if copy.shared_as:  # as after %cd
        folder = str(PurePosixPath(copy.shared_as, beside_notebook))
        return replace(
            script, folder=folder, enters="cwd" not in node_streams.link.job.record.options
        )
    if script.is_module:
        return script
    return replace(script, target=literal(file.relative_to(source).as_posix()))


def send_edits(
    node_streams: NodeStreams, source: Path, folder: str, edited: Collection[Path], quiet: bool
) -> None:
    """Copy these files, and any code that they may need and the ranks lack altogether."""
    request = SyncFolder(node=0, folder=folder, token="", source=str(source))
    stamps = {path: atomic_files.stamp(path.stat()) for path in edited}
    with (
        ProgressLine(node_streams.link.ui, quiet) as progress,
        sync.meeting(node_streams, source, request, progress) as nodes,
    ):
        _CodeSync(node_streams, source, nodes, progress).send(edited, True, only_adds=True)
    node_streams.synced |= stamps


def _since_synced(synced: dict[Path, str]) -> tuple[list[Path], list[Path]]:
    """Files of any kind that have been edited, and code that is gone, which is then forgotten."""
    edited, removed = [], []
    for path, stamp in list(synced.items()):
        try:
            edited += [path] * (atomic_files.stamp(path.stat()) != stamp)
        except OSError:
            del synced[path]
            removed += [path] * (path.suffix == ".py")
    return edited, removed


def _local_file(script: Script, here: Path) -> Path | None:
    if not script.is_module:
        return _local_path(script.target, here)
    stem = script.target.replace(".", "/")
    return _local_path(f"{stem}.py", here) or _local_path(f"{stem}/__main__.py", here)


def _named_settings(script: Script, here: Path) -> set[Path]:
    """As in `--config base.yaml` or `--config=base.json`."""
    named = filter(None, (_local_path(word.rpartition("=")[2], here) for word in script.arguments))
    return {
        path
        for path in named
        if path.suffix in _CODE
        or (path.suffix == ".json" and path.stat().st_size <= _MAX_JSON_BYTES)
    }


def _local_path(template: str, here: Path) -> Path | None:
    """A path with a variable, or an absolute one outside the notebook's folder, is the ranks'."""
    if literal(text := expand(template, {})) != template:
        return None
    path = Path(os.path.normpath(here / text))
    is_ours = path.is_relative_to(here) or not os.path.isabs(text)
    return path if is_ours and os.path.exists(path) else None


class _Code(Project):
    """Collects the files around a script that count as its code."""

    def __init__(
        self, root: Path, excluded: Collection[Path], named: Collection[Path], with_rest: bool
    ) -> None:
        self._seen, self._with_rest = 0, with_rest
        super().__init__(root, excluded)
        files = {e.path: (e, status) for e, status in self.found if e.kind is not EntryKind.FOLDER}
        for path in named:  # even if git ignores it, or it is a link
            if path.is_file() and path.is_relative_to(root):
                name, status = path.relative_to(root).as_posix(), path.stat()
                mode = None if os.name == "nt" else status.st_mode & 0o777
                files[name] = Entry(name, EntryKind.FILE, status.st_size, mode), status
        used = {str(folder) for name in files for folder in PurePosixPath(name).parents}
        self.found = [*(found for found in self.found if found[0].path in used), *files.values()]

    def _add(self, path: Path, name: str) -> bool:
        self._seen += 1
        if not self._with_rest or path.name.startswith("."):
            return False
        if self._seen > MAX_FILES_SEEN:
            raise self._too_large(f"more than {MAX_FILES_SEEN:,} files, such as {name}")
        is_wanted = name.endswith(_CODE) or (path.is_dir() and not path.is_symlink())
        return is_wanted and super()._add(path, name)

    def _too_large(self, how: str) -> SpmdError:
        return SpmdError(
            f"Nothing was run: the code around the script has to be copied, and {self.root} has "
            f"{how}. List the folders of data in .gitignore, or give the script's absolute path on "
            "the nodes."
        )


class _CodeSync(sync.Sync):
    @property
    def shared_as(self) -> str | None:
        """The nodes' path of the source, if they all see it."""
        paths = {node.target.source_path for node in self._nodes}
        return paths.pop() if len(paths) == 1 else None

    def send(self, named: Collection[Path], with_rest: bool, only_adds: bool = False) -> None:
        """With `only_adds`, the rest replaces nothing, and no script runs in the source."""
        if (self.shared_as and not only_adds) or not self._writers:
            self._writers = {}
            self._finish({})
            return
        code = _Code(self._source, self._excluded, named, with_rest)

        def to_send(entry: Entry) -> Entry:
            if only_adds:
                return replace(entry, yields=self._source / entry.path not in named)
            # What was fetched is no exception here: the copy beside the notebook is the one to run.
            return replace(entry, yields=False) if entry.path.endswith(".py") else entry

        entries = tuple(map(to_send, self._with_digests(code)))
        copied, _, notes = self._copy(code, entries)
        if copied:
            where = next(iter(self._writers.values())).target.path
            notes.insert(0, f"Copied to {where}: {some(sorted(copied))}")
        self._progress.result = "\n".join(notes)
