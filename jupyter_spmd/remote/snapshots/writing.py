"""The stages in which the nodes write a snapshot, with torch.distributed.checkpoint's writer.

`dcp.save` would need a process group, which a lost node would leave hanging. So the hub calls each
stage on all nodes in turn, and they pass their results on in files.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from ..messages.snapshots import WriteSnapshot, WritingStage
from .in_memory import MemorySource
from .items import ALIASES, OURS, Item, TensorItem, ValueItem

_NOTE = "note-"
_COMPARED_AT_A_TIME = 2**20

Survey = dict[int, dict[str, tuple[Item, object]]]  # by rank and key; equal items have equal marks


@dataclass
class _Share:
    """What one node writes."""

    plan: SavePlan
    sources: list[tuple[int, str] | bytes]  # for each of the plan's items: a rank and a key


class Writing:
    def __init__(self, order: WriteSnapshot) -> None:
        self._order, self._folder = order, Path(order.folder)
        self._ranks = dict(zip(order.ranks, map(MemorySource, order.paths), strict=True))
        self._storage = FileSystemWriter(order.folder, per_thread_copy_ahead=0)
        self._storage.set_up_storage_writer(order.node == 0)

    def carry_out(self) -> None:
        stage, node = self._order.stage, self._order.node
        if stage is WritingStage.SURVEY:
            self._leave(f"survey-{node}", self._survey())
        elif stage is WritingStage.WRITE:
            self._leave(f"results-{node}", self._write(self._note(f"share-{node}")))
        elif stage is WritingStage.PLAN and node == 0:
            self._plan(self._notes("survey"))
        elif node == 0:
            self._storage.finish(self._note("metadata"), self._notes("results"))
            for note in self._folder.glob(f"{_NOTE}*"):
                note.unlink()

    def _leave(self, name: str, content: object) -> None:
        (self._folder / f"{_NOTE}{name}").write_bytes(pickle.dumps(content))

    def _note(self, name: str) -> Any:
        return pickle.loads((self._folder / f"{_NOTE}{name}").read_bytes())

    def _notes(self, kind: str) -> list[Any]:
        return [self._note(f"{kind}-{node}") for node in range(self._order.nodes)]

    def _survey(self) -> Survey:
        """A digest takes longer than a comparison, so a node's replicas share one."""
        survey: Survey = defaultdict(dict)
        latest: dict[str, tuple[bytes | memoryview, bytes]] = {}
        for rank, source in self._ranks.items():
            for key, item in source.items.items():
                kind = (item.shape, item.dtype, item.mesh) if isinstance(item, TensorItem) else ()
                digest = b""
                if not (isinstance(item, TensorItem) and item.mesh):
                    data = source.bytes_of(key)
                    if not (key in latest and _are_equal(latest[key][0], data)):
                        latest[key] = data, hashlib.sha1(data, usedforsecurity=False).digest()
                    digest = latest[key][1]
                brief = replace(item, pickled=b"") if isinstance(item, ValueItem) else item
                survey[rank][key] = brief, (kind, digest)
        return survey

    def _plan(self, surveys: list[Survey]) -> None:
        """Equal items are written once. The first rank's has the plain key, and others an alias."""
        shares = [_Share(SavePlan([]), []) for _ in surveys]
        versions: dict[str, dict[object, str]] = defaultdict(dict)
        aliases: dict[int, dict[str, str]] = defaultdict(dict)
        paths, planned = {}, set()

        def add(share: _Share, stored: str, item: Item, source: tuple[int, str] | bytes) -> None:
            is_empty = isinstance(item, TensorItem) and not item.nbytes and all(item.shape)
            if (part := (stored, getattr(item, "offsets", ()))) not in planned and not is_empty:
                planned.add(part)
                is_ours = stored.startswith(f"{OURS}.")
                paths[stored] = tuple(stored.split(".", 1)) if is_ours else item.path
                share.plan.items.append(_write_item(stored, item))
                share.sources.append(source)

        for share, survey in zip(shares, surveys, strict=True):
            for rank, items in survey.items():
                for key, (item, mark) in items.items():
                    alias = f"{OURS}.rank{rank}.{key}" if versions[key] else key
                    if (stored := versions[key].setdefault(mark, alias)) != key:
                        aliases[rank][key] = stored
                    add(share, stored, item, (rank, key))
        add(shares[0], ALIASES, ValueItem((), b""), pickle.dumps(dict(aliases)))
        plans, metadata = create_default_global_save_plan([share.plan for share in shares])
        for node, plan in enumerate(self._storage.prepare_global_plan(plans)):
            self._leave(f"share-{node}", replace(shares[node], plan=plan))
        self._leave("metadata", replace(metadata, planner_data=paths))

    def _write(self, share: _Share) -> list[Any]:
        ranks = self._ranks
        sources = dict(zip((item.index for item in share.plan.items), share.sources, strict=True))

        class Planner(DefaultSavePlanner):
            def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
                if isinstance(source := sources[write_item.index], bytes):
                    return _saved(source)
                rank, key = source
                if write_item.type is WriteItemType.BYTE_IO:
                    return _saved(bytes(ranks[rank].bytes_of(key)))
                return ranks[rank].tensor(key)

        results: list[Any] = self._storage.write_data(share.plan, Planner()).wait()
        return results


def _are_equal(first: bytes | memoryview, second: bytes | memoryview) -> bool:
    step = _COMPARED_AT_A_TIME
    pieces = (slice(start, start + step) for start in range(0, len(first), step))
    return len(first) == len(second) and all(bytes(first[p]) == bytes(second[p]) for p in pieces)


def _write_item(key: str, item: Item) -> WriteItem:
    if isinstance(item, ValueItem):
        return WriteItem(index=MetadataIndex(key), type=WriteItemType.BYTE_IO)
    chunk = ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.local_shape))
    data = TensorWriteData(chunk, TensorProperties(dtype=item.dtype), torch.Size(item.shape))
    index = MetadataIndex(key, chunk.offsets)
    return WriteItem(index=index, type=WriteItemType.SHARD, tensor_data=data)


@dataclass
class _Pickled:
    """Is loaded as the value itself, whose class this process may not have."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def _saved(pickled: bytes) -> io.BytesIO:
    torch.save(_Pickled(pickled), buffer := io.BytesIO())
    return buffer
