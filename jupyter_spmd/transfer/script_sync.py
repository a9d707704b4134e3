"""What a node says in the sync before a script, in place of its usual answers."""

from __future__ import annotations

from dataclasses import dataclass

from .file_copy import SyncStep, SyncTarget


@dataclass(frozen=True)
class CodeTarget(SyncTarget):
    source_path: str | None  # that of the notebook's very folder, if this node sees it


@dataclass(frozen=True)
class CodeStored(SyncStep):
    replaced: tuple[str, ...]  # files that the notebook had not sent
    kept_in: str
