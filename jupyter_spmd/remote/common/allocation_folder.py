"""The allocation's folder, as the hub and the agents use it."""

from __future__ import annotations

import os
from pathlib import Path

from ...protocol import records
from ...protocol.records import Record, Secrets


class Folder:
    """Reads the record, the secrets and the names of the nodes once, at the start."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.record = records.load(Record, self.read(records.RECORD))
        self.secrets = records.load(Secrets, self.read(records.SECRETS))
        self.node_names = self.read(records.NODES).split()

    def read(self, name: str) -> str:
        return (self.path / name).read_text(encoding="utf-8")

    def has(self, name: str) -> bool:
        # Listing the folder makes NFS look again, where a failed open is cached for a minute.
        return name in os.listdir(self.path)

    def write(self, name: str, text: str) -> None:
        """Readers see the whole text or no file."""
        draft = self.path / f".{name}.{os.getpid()}"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)

    def report_error(self, source: str, text: str) -> None:
        """Tell the notebook why the allocation cannot start."""
        self.write(records.ERROR_PREFIX + source, text)
