"""Making sure that a script which is beside the notebook is the one that the ranks run.

It is a sync of code and settings alone. Data and results are copied only when the user asks.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..protocol.errands.files import Entry, EntryKind, FileListing, FilesWanted
from ..protocol.errors import Interrupted
from ..protocol.expansion import expand, literal
from ..protocol.messages import Script
from . import syncing
from .errands import Errands
from .meter import Meter, some
from .project import Project

_CODE = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")


def send_code(errands: Errands, script: Script, quiet: bool) -> Script:
    """Returns the script as the ranks will find it."""
    here = Path.cwd().resolve()
    if not (file := _local_file(script, here)):
        return script
    source = Path(os.path.commonpath([here, file]))  # as in `../train.py`
    settings = (_local_path(word.rpartition("=")[2], here) for word in script.arguments)
    named = {file, *(path for path in settings if path and path.suffix == ".json")}
    with Meter(quiet) as meter:
        try:
            with errands.connected("%spmd_run") as dispatcher, contextlib.ExitStack() as pipes:
                names = [node.name for node in errands.attachment.nodes]
                nodes = syncing._meet(dispatcher, pipes, names, source, ".", meter)
                state = Path(errands.attachment.job.site.state_dir).resolve()
                _CodeSync(source, here, nodes, meter).send(named, state)
        except KeyboardInterrupt:
            raise Interrupted("The script was not run.") from None
    beside_notebook = here.relative_to(source).as_posix()
    if script.is_module or all(node.target.within_source == beside_notebook for node in nodes):
        return script
    return replace(script, target=literal(file.relative_to(source).as_posix()))


def _local_file(script: Script, here: Path) -> Path | None:
    if not script.is_module:
        path = _local_path(script.target, here)
        return path if path and path != here and not here.is_relative_to(path) else None
    stem = script.target.replace(".", "/")
    return _local_path(f"{stem}.py", here) or _local_path(f"{stem}/__main__.py", here)


def _local_path(template: str, here: Path) -> Path | None:
    """A path with a variable, or an absolute one outside the notebook's folder, is the ranks'."""
    if literal(text := expand(template, {})) != template:
        return None
    path = Path(os.path.normpath(here / text))
    is_ours = path.is_relative_to(here) or not os.path.isabs(text)
    return path if is_ours and os.path.exists(path) else None


class _Code(Project):
    def __init__(self, root: Path, excluded: Collection[Path], named: Collection[Path]) -> None:
        super().__init__(root, excluded)
        files = {e.path: (e, status) for e, status in self.found if e.kind is not EntryKind.FOLDER}
        for path in named:  # even if git ignores it, or it is a link
            if path.is_file() and path.is_relative_to(root):
                name, status = path.relative_to(root).as_posix(), path.stat()
                mode = None if os.name == "nt" else status.st_mode & 0o777
                files.setdefault(name, (Entry(name, EntryKind.FILE, status.st_size, mode), status))
        used = {str(folder) for name in files for folder in PurePosixPath(name).parents}
        self.found = [*(found for found in self.found if found[0].path in used), *files.values()]

    def _add(self, path: Path, name: str) -> bool:
        is_wanted = name.endswith(_CODE) or (path.is_dir() and not path.is_symlink())
        return is_wanted and not path.name.startswith(".") and super()._add(path, name)


class _CodeSync(syncing._Sync):
    def send(self, named: Collection[Path], state_dir: Path) -> None:
        wanted: dict[int, list[Entry]] = {}
        if self._writers:
            inner = filter(None, (node.target.within_source for node in self._writers.values()))
            code = _Code(self._source, {state_dir, *(self._source / p for p in inner)}, named)
            # What was fetched is no exception here: the copy beside the notebook is the one to run.
            entries = tuple(
                replace(entry, yields=False) if entry.path.endswith(".py") else entry
                for entry in self._with_digests(code)
            )
            for node in self._writers.values():
                node.talk.say(FileListing(entries))
            for number, node in self._writers.items():
                wanted[number] = [entries[index] for index in node.talk.hear(FilesWanted).indexes]
            self._send(wanted)
        self._finish(wanted)
        if copied := syncing._files_among([entry for each in wanted.values() for entry in each]):
            where = next(iter(self._writers.values())).target.path
            self._meter.result = f"Copied to {where}: {some(sorted(copied))}"
