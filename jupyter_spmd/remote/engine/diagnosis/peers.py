"""Which ranks should hold the same values of a model's tensor."""

from __future__ import annotations

import contextlib
import re
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from ....protocol.findings import Mesh
from ...snapshots.items import is_dtensor
from ..patches import Torch
from ..recovery.instances import made_by

_PIPELINE = re.compile(r"pp|pipe.*|stages?", re.IGNORECASE)


class Peers:
    """It gives keys, which are equal on those ranks. It is made for one look at the models."""

    def __init__(self) -> None:
        self.mesh: Mesh | None = None  # the first that it has met
        self._keys: dict[tuple[int, bool], str] = {}
        self.ddp_of: dict[int, Any] = {}  # by the id of a parameter or buffer, as is the next
        self._stage_of: dict[int, int] = {}
        for ddp in made_by(Torch.NEW_DDP):
            self.ddp_of |= dict.fromkeys(_ids_in(getattr(ddp, "module", None)), ddp)
        for schedule in made_by(Torch.NEW_PIPELINE):
            for stage in getattr(schedule, "_stages", [getattr(schedule, "_stage", None)]):
                for each in _ids_in(getattr(stage, "submod", None)):
                    self._stage_of[each] = stage.stage_index

    def of_model(self, tensor: Any, sibling: Any) -> str:
        """For a parameter or a buffer. `sibling` is a DTensor of the same model, if it has any.

        Dimensions of the whole mesh that its own mesh lacks are replicas, but for a pipeline's.
        """
        stage = self._stage_of.get(id(tensor), "")
        if is_dtensor(spread := tensor if is_dtensor(tensor) else sibling):
            return f"{self._key(spread.device_mesh, of_model=True)}/{stage}"
        with contextlib.suppress(KeyError, AttributeError):  # no DDP, or its group has gone
            members = dist.get_process_group_ranks(self.ddp_of[id(tensor)].process_group)
            return f"{hash(tuple(members))}/{stage}"
        return f"/{stage}"

    def of_value(self, tensor: Any) -> str:
        """An activation on one dimension's mesh may well differ along the others."""
        return self._key(tensor.device_mesh, of_model=False) if is_dtensor(tensor) else ""

    def _key(self, mesh: Any, of_model: bool) -> str:
        if (id(mesh), of_model) not in self._keys:
            root = _root_of(mesh)
            names = root.mesh_dim_names or tuple(f"dimension {at}" for at in range(root.ndim))
            if not self.mesh:
                self.mesh = Mesh(names, tuple(root.shape), tuple(root.mesh.flatten().tolist()))
            places = zip(names, root.get_coordinate() or (), strict=False)
            stages = [at for name, at in places if _PIPELINE.fullmatch(name)]
            members = (root if of_model else mesh).mesh.flatten().tolist()
            self._keys[id(mesh), of_model] = str(zlib.crc32(f"{members}{stages}".encode()))
        return self._keys[id(mesh), of_model]


def shard_key(tensor: Any) -> str:
    """Equal on the ranks that hold the same part."""
    if not is_dtensor(tensor):
        return ""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return "".join(f"/{at}" for placement, at in places if not placement.is_replicate())


def _ids_in(module: Any) -> list[int]:
    is_module = isinstance(module, torch.nn.Module)
    return list(map(id, (*module.parameters(), *module.buffers()))) if is_module else []


def _root_of(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return vars(device_mesh)["_mesh_resources"].get_root_mesh(mesh)  # before torch 2.10
