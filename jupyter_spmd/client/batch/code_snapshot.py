"""A snapshot of a folder on this machine, for a batch job."""

from __future__ import annotations

import hashlib
import io
import os
import re
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from shlex import quote

from ...jobs.site import Site
from ...options.request import Request
from ...output.wording import count, precise_size
from ...protocol.errors import SpmdError
from ...protocol.expansion import shell_word
from ...transfer.file_copy import Entry, EntryKind, why
from ...transport.remote_files import change_files, write_large_file
from ..files.selection import Limits, Project
from ..ui.progress import ProgressLine, some

_LIMITS = Limits(
    "a snapshot",
    "Nothing was submitted",
    "List what is not code in .gitignore. The job reads data from its working folder.",
    total_bytes=50 * 2**20,
    file_bytes=5 * 2**20,
    suffixes=(".ipynb",),
)
_PROJECT_SIGNS = (".git", "pyproject.toml", "spmd.toml")
_MAX_COMPARED = 1000


def _root_of(script: Path, here: Path) -> Path:
    """The project, if it has the notebook in one folder and the script in another."""
    above = next((folder for folder in script.parents if here.is_relative_to(folder)), None)
    is_project = above and any((above / sign).exists() for sign in _PROJECT_SIGNS)
    return above if above and is_project and above != Path.home().resolve() else script.parent


class Snapshot:
    """Of the notebook's folder, or of the script's if that is elsewhere or ignored."""

    def __init__(self, script: Path | None, excluded: Collection[Path]) -> None:
        here = Path.cwd().resolve()
        root = here if not script or script.is_relative_to(here) else _root_of(script, here)
        project = Project(root, excluded, _LIMITS)
        folders = {root / entry.path for entry, _ in project.found} | {root}
        if script and script.parent not in folders:
            project = Project(root := script.parent, excluded, _LIMITS)
        self.root, self._left_out = root, project.left_out
        entries = {entry.path: entry for entry, _ in project.found}
        self.script = script.relative_to(root).as_posix() if script else ""
        if script:
            entries.setdefault(self.script, Entry(self.script, EntryKind.FILE))
        self._contents = {
            name: (entries[name], self._read(entries[name])) for name in sorted(entries)
        }

    def _read(self, entry: Entry) -> bytes:
        path = self.root / entry.path
        try:
            return path.read_bytes() if entry.kind is EntryKind.FILE else b""
        except OSError as error:
            raise SpmdError(
                f"Nothing was submitted: {path} cannot be read ({why(error)}). "
                "If the job does not need it, list it in .gitignore."
            ) from None

    def _digest(self) -> str:
        hasher = hashlib.sha256()
        for name, (entry, data) in self._contents.items():
            shape = (name, entry.kind.value, entry.mode, entry.version, len(data))
            hasher.update(ascii(shape).encode() + data)
        return hasher.hexdigest()[:32]

    def _pack(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
            for name, (entry, data) in self._contents.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(data), (entry.mode or 0) | 0o600
                if entry.kind is EntryKind.FOLDER:
                    member.type, member.mode = tarfile.DIRTYPE, 0o700
                elif entry.kind is EntryKind.LINK:
                    member.type, member.linkname = tarfile.SYMTYPE, entry.version
                archive.addfile(member, io.BytesIO(data))
        return buffer.getvalue()

    def install(self, site: Site, folder: str, progress: ProgressLine) -> None:
        """Its archive is kept on the cluster, so that a sweep sends it once."""
        archive = f"{site.state_dir}/snapshots/{self._digest()}.tar.gz"
        if site.shell.run(f"test -f {quote(archive)}").status:
            progress.begin("Copying the snapshot", len(data := self._pack()))
            write_large_file(site.shell, archive, data, progress.advance)
        change_files(site.shell, f"tar -xzmf {quote(archive)} -C {quote(folder)}")

    def name_of(self, path: str) -> str:
        """Within the snapshot. Empty if it is not there."""
        whole = Path(os.path.normpath(Path.cwd().resolve() / path))
        name = whole.relative_to(self.root).as_posix() if whole.is_relative_to(self.root) else ""
        return name if name in self._contents else ""

    def stale(self, site: Site, request: Request) -> list[str]:
        """Files that differ in the job's working folder. Imports find the snapshot's first."""
        sums = [
            f"{hashlib.sha256(data).hexdigest()}  {name}\n"
            for name, (entry, data) in self._contents.items()
            if entry.kind is EntryKind.FILE and not name.endswith(".py") and name.isprintable()
        ]
        enter = shell_word(request.cwd) if request.cwd else f"{quote(os.getcwd())} || cd"
        listing = quote("".join(sums[:_MAX_COMPARED]))
        check = f"printf %s {listing} | LC_ALL=C timeout 10 sha256sum --check --ignore-missing"
        answer = site.shell.run(f"{{ cd -- {enter}; }} && {check}") if sums else None
        return re.findall(r"^(.*): FAILED$", answer.output if answer else "", re.MULTILINE)

    def notes(self) -> Iterator[str]:
        files = [data for entry, data in self._contents.values() if entry.kind is EntryKind.FILE]
        amount = f"{count(len(files), 'file')} ({precise_size(sum(map(len, files)))})"
        yield f"Snapshot: {amount} of {self.root}"
        if self._left_out:
            yield f"Left out: {some(sorted(self._left_out))}"
