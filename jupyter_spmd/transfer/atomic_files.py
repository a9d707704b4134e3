"""Writing files whole, and telling cheaply whether one has changed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

TEMPORARY = ".spmd-tmp-"  # begins the names of drafts and markers, which are never copied
_SETTLED_S = 2  # some file systems count in whole seconds, and FAT in twos
_MAX_DIGESTS = 200_000

_digests: dict[str, tuple[str, str]] = {}  # a stamp and a digest, by path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to make a file under. It takes the place of `path` only if all goes well."""
    draft = path.with_name(TEMPORARY + secrets.token_hex(8))
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def create(path: Path, contents: Iterable[memoryview], mode: int | None) -> None:
    """The umask applies, so a copy is never open to more people than its original."""
    allowed = 0o666 if mode is None else mode & 0o777 | 0o600
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, allowed)) as file:
        for data in contents:
            file.write(data)


@contextlib.contextmanager
def marker(path: Path) -> Iterator[None]:
    """An empty file. Whoever sees it has the same folder, under whatever name."""
    try:
        with contextlib.suppress(OSError):  # if writing is needed, that will say what is wrong
            path.touch()
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def marker_name(token: str, node: int | None = None) -> str:
    return f"{TEMPORARY}{token}-{'notebook' if node is None else node}"


def stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def is_settled(status: os.stat_result) -> bool:
    """Whether a change from now on would have to change the file's stamp."""
    return time.time() - max(status.st_mtime, status.st_ctime) > _SETTLED_S


def digest(path: str, status: os.stat_result) -> str:
    known, found = _digests.get(path, ("", ""))
    if known == stamp(status):
        return found
    settled, hasher = is_settled(status), hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while data := file.read(2**18):
            hasher.update(data)
    found = hasher.hexdigest()[:32]
    if len(_digests) >= _MAX_DIGESTS:
        _digests.clear()
    if settled:
        _digests[path] = stamp(status), found
    return found
