"""A DTensor as one line, which is the same on all ranks and needs no communication."""

from __future__ import annotations

from typing import Any

from IPython.core.interactiveshell import InteractiveShell


def install(shell: InteractiveShell) -> None:
    """By name, so that torch is not imported for it."""
    formatter = shell.display_formatter.formatters["text/plain"]  # type: ignore[union-attr]
    formatter.for_type_by_name("torch.distributed.tensor", "DTensor", _show)


def _show(tensor: Any, printer: Any, _: bool) -> None:
    mesh = tensor.device_mesh
    names = [f"{name}=" for name in mesh.mesh_dim_names or ()] or [""] * mesh.ndim
    sizes = ", ".join(f"{name}{size}" for name, size in zip(names, mesh.shape, strict=True))
    placements = ", ".join(map(repr, tensor.placements)).replace("dim=", "")
    printer.text(
        f"DTensor(shape={list(tensor.shape)}, dtype={str(tensor.dtype).removeprefix('torch.')}, "
        f"mesh=({sizes}), placements=({placements}))"
    )
