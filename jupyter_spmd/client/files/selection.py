"""Choosing the files of a local folder that a sync or a snapshot takes."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ...output.wording import count, precise_size
from ...protocol.errors import SpmdError
from ...transfer import atomic_files
from ...transfer.file_copy import Entry, EntryKind, why
from .gitignore import Rules

MAX_SYNC_BYTES = 500 * 2**20
MAX_SYNC_ENTRIES = 20_000

# .ssh holds keys that must stay here, and could replace those that the login depends on.
_NEVER = {".git", ".ipynb_checkpoints", ".jupyter_spmd", ".ssh", "__pycache__"}
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_NAMED = 5


@dataclass(frozen=True)
class Limits:
    noun: str
    refusal: str
    advice: str
    total_bytes: int
    file_bytes: int | None = None  # larger files are left out
    suffixes: tuple[str, ...] = ()  # of files that are never wanted


_SYNC = Limits(
    "a sync",
    "Nothing was copied",
    "List what the ranks do not need in .gitignore, or name a folder, as in `%spmd_sync src`. "
    "For data, use rsync or scp.",
    MAX_SYNC_BYTES,
)


class Project:
    """Raises if the folder is too large, without reading any file or looking far past the limit."""

    def __init__(self, root: Path, excluded: Collection[Path], limits: Limits = _SYNC) -> None:
        self.root, self._excluded, self._limits = root, excluded, limits
        self.found: list[tuple[Entry, os.stat_result]] = []
        self.left_out: list[str] = []  # those that the user may not expect
        self.ignored = 0
        self._home = Path.home().resolve()
        folders = [(root, "", Rules.above(root))]
        for folder, prefix, rules in folders:  # level by level, so large files are met early
            folders += self._list(folder, prefix, rules.within(folder))
        if (total := sum(entry.size for entry, _ in self.found)) > limits.total_bytes:
            raise self._too_large(
                f"{precise_size(total)}, and {limits.noun} is limited to "
                f"{precise_size(limits.total_bytes)}"
            )

    def _list(self, folder: Path, prefix: str, rules: Rules) -> list[tuple[Path, str, Rules]]:
        below = []
        try:
            with os.scandir(folder) as children:
                for child in children:
                    path, name = folder / child.name, prefix + child.name
                    is_folder = child.is_dir(follow_symlinks=False)
                    if rules.ignore(path, is_folder):
                        self.ignored += 1
                        if is_folder and os.path.exists(path / "__init__.py"):
                            self.left_out.append(f"{name}/ (a package that is in .gitignore)")
                    elif not self._is_never_sent(path, is_folder) and self._add(path, name):
                        below.append((path, f"{name}/", rules))
        except OSError as error:
            if not prefix:
                raise SpmdError(f"{folder} cannot be read ({why(error)}).") from None
            self.left_out.append(f"{prefix} ({why(error)})")
        return below

    def _is_never_sent(self, path: Path, is_folder: bool) -> bool:
        if path.name in _NEVER or path.name.startswith(atomic_files.TEMPORARY):
            return True
        if path.suffix in self._limits.suffixes and not is_folder:
            return True
        if path.name.startswith(".") and path.parent == self._home:  # this machine's settings
            return True
        return is_folder and (
            path in self._excluded or any(os.path.exists(path / s) for s in _ENVIRONMENT_SIGNS)
        )

    def _add(self, path: Path, name: str) -> bool:
        """Whether it is a folder to look into."""
        try:
            entry, status = self._describe(path, name)
        except OSError as error:
            self.left_out.append(f"{name} ({why(error)})")
            return False
        self.found.append((entry, status))
        if len(self.found) > MAX_SYNC_ENTRIES:
            raise self._too_large(
                f"more than the {MAX_SYNC_ENTRIES:,} files and folders "
                f"that {self._limits.noun} is limited to"
            )
        return entry.kind is EntryKind.FOLDER

    def _describe(self, path: Path, name: str) -> tuple[Entry, os.stat_result]:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode) or _is_junction(status):
            status, target = path.stat(), path.resolve()
            if target.is_relative_to(self.root):
                relative = Path(os.path.relpath(target, path.parent)).as_posix()
                return Entry(name, EntryKind.LINK, version=relative), status
            if stat.S_ISDIR(status.st_mode):  # most often a data set
                raise OSError("a link to a folder elsewhere")
        if stat.S_ISDIR(status.st_mode):
            return Entry(name, EntryKind.FOLDER), status
        if not stat.S_ISREG(status.st_mode):
            raise OSError("neither a file nor a folder")
        if (most := self._limits.file_bytes) and status.st_size > most:
            raise OSError(f"over {precise_size(most)}")
        mode = None if os.name == "nt" else status.st_mode & 0o777
        return Entry(name, EntryKind.FILE, status.st_size, mode), status

    def _too_large(self, how: str) -> SpmdError:
        files = [entry for entry, _ in self.found if entry.kind is EntryKind.FILE]
        largest = sorted(files, key=lambda entry: -entry.size)[:_NAMED]
        lines = ["The largest files:", *(f"  {precise_size(f.size):>9}  {f.path}" for f in largest)]
        if len(self.found) > MAX_SYNC_ENTRIES:
            tops = Counter(e.path.split("/")[0] for e, _ in self.found if "/" in e.path)
            if fullest := [f"{top}/ ({count(n, 'file')})" for top, n in tops.most_common(_NAMED)]:
                lines.append(f"The fullest folders so far: {', '.join(fullest)}.")
        return SpmdError(
            "\n".join(
                [f"{self._limits.refusal}: {self.root} has {how}.", *lines, self._limits.advice]
            )
        )


def _is_junction(status: os.stat_result) -> bool:
    return getattr(status, "st_reparse_tag", None) == 0xA0000003  # `stat` names it on Windows only
