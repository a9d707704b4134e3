"""Snapshots on the disk: finding them, making one whole, and removing old ones. All of it blocks.

An owner's *home* is a folder under `state_dir`. It has each snapshot, or a link to it.
"""

from __future__ import annotations

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from .....protocol import records
from .....protocol.codec import to_json
from .....protocol.snapshots import MANIFEST, Manifest

_DRAFT = ".unfinished-"
_PUSH = "push-"
_KEPT_OF_OWN = 2
_KEPT_OTHER_JOBS = 2  # so that a run that was started afresh by mistake costs no earlier one


class Stored(NamedTuple):
    path: Path
    manifest: Manifest

    def payloads(self) -> dict[str, bytes]:
        digests = self.manifest.setup.payloads
        return {digest: (self.path / f"{_PUSH}{digest}").read_bytes() for digest in digests}


def owner_of(allocation: str) -> str:
    return allocation.partition("-")[0]


def home_of(allocation_folder: Path, allocation: str) -> Path:
    return allocation_folder.parents[1] / records.KEPT / owner_of(allocation)


def find(folder: Path, pattern: str = "*", minds_newer: bool = False) -> list[Stored]:
    """The whole snapshots, the newest first. With `minds_newer`, a later format is an error."""
    found = []
    for path in (folder, *folder.glob(pattern)):
        try:
            if not path.name.startswith(_DRAFT):
                text = (path / MANIFEST).read_text(encoding="utf-8")
                found.append(Stored(path, records.load(Manifest, text, f"In {path}, the")))
        except records.NewerRecord:
            if minds_newer:
                raise
        except (OSError, ValueError, KeyError, TypeError):  # it is something else
            pass
    return sorted(found, key=lambda stored: -stored.manifest.taken_at)


def mark(folder: Path, allocation: str) -> Path:
    """Make the folder, and in it a file by which the nodes can tell that they share it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (marker := folder / f".seen-by-{allocation}").touch()
    return marker


def begin(folder: Path, manifest: Manifest) -> Path:
    """Drafts that were cut off, by a job's end for one, go first."""
    for draft in folder.glob(f"{_DRAFT}{owner_of(manifest.allocation)}-*"):
        discard(draft)
    draft = folder / f"{_DRAFT}{manifest.allocation}-{manifest.number}"
    draft.mkdir(mode=0o700, parents=True)
    return draft


def finish(draft: Path, home: Path, manifest: Manifest, payloads: Mapping[str, bytes]) -> Stored:
    for digest, payload in payloads.items():
        (draft / f"{_PUSH}{digest}").write_bytes(payload)
    (draft / MANIFEST).write_text(to_json(manifest), encoding="utf-8")
    path = draft.rename(draft.with_name(_name_of(manifest)))
    with contextlib.suppress(OSError):  # without the link, `dir=` still finds it
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / path.name).symlink_to(path)
    _prune(find(path.parent) + find(home), manifest.allocation)
    return Stored(path, manifest)


def discard(path: Path) -> None:
    """The manifest goes first, so that half of a snapshot is never taken for one."""
    with contextlib.suppress(OSError):
        (path / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(path.resolve(), ignore_errors=True)
        path.unlink()  # if it was a link


def _name_of(manifest: Manifest) -> str:
    return f"step-{manifest.step}-{manifest.allocation}-{manifest.number}"


def _prune(found: Iterable[Stored], allocation: str) -> None:
    """Another owner's, and one that the user has renamed or copied, are not ours to remove."""
    paths: dict[Manifest, list[Path]] = {}
    for path, manifest in found:
        is_as_made = path.resolve().name == path.name == _name_of(manifest)
        if is_as_made and owner_of(manifest.allocation) == owner_of(allocation):
            paths.setdefault(manifest, []).append(path)
    seen = Counter({allocation: 1 - _KEPT_OF_OWN})
    for manifest in sorted(paths, key=lambda each: -each.taken_at):
        seen[manifest.allocation] += 1
        if (
            seen[manifest.allocation] > 1
            or list(seen).index(manifest.allocation) > _KEPT_OTHER_JOBS
        ):
            for path in paths[manifest]:
                discard(path)
