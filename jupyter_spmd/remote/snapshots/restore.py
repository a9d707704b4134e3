"""Putting a snapshot's items back into the objects that the set-up has built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...protocol.errors import SpmdError
from ..common.model_names import plain_name
from .capture import Capture, children, rebuilt
from .items import LAYOUT, Path, Source, is_dtensor, key_of

_MOST_NAMED = 3


class Restore:
    """Tensors are filled where they are, so that a GPU needs no room for a second model."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._layout = layout = source.values([LAYOUT])[LAYOUT]
        self._stateful, self._sharded = set(layout["stateful"]), set(layout["sharded"])
        self._on_gpu = set(layout["on_gpu"]) if torch.cuda.is_available() else set()
        self.names: list[str] = list(layout["tree"])

    def into(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Returns each name's value. What has changed its shape is refused before any is filled."""
        self._live, tree = Capture(variables), self._layout["tree"]
        self._groups_of: dict[str, tuple[Path, Any]] = {}
        keys = [key for name, node in tree.items() for key in self._checked((name,), node)]
        targets = {
            key: self._target(key, *it) for key in keys if (it := self._source.describe(key))
        }
        self._items = self._source.values([key for key in keys if key not in targets]) | targets
        for key, (path, node) in self._groups_of.items():
            if _members(self._build(path, node)) != _members(
                self._live.states[key]["param_groups"]
            ):
                raise SpmdError(f"`{key}` has other parameters or groups than in the snapshot")
        with torch.no_grad():
            self._source.fill({key: tensor.detach() for key, tensor in targets.items()})
        return {name: self._build((name,), node) for name, node in tree.items()}

    def variable_of(self, key: str) -> str:
        """That which an item is part of, unless the item is a DTensor."""
        owners = (name for name in self.names if f"{key}.".startswith(f"{name}."))
        return "" if key in self._sharded else next(owners, "")

    def _checked(self, path: Path, node: Any) -> Iterator[str]:
        """The keys below a node."""
        if (key := key_of(path)) in self._stateful:
            if key not in self._live.stateful:
                raise SpmdError(
                    f"there is no `{key}` with a load_state_dict(). Build it in a %%spmd setup cell"
                )
            if isinstance(self._live.stateful[key], torch.nn.Module):
                self._check_module(key, node)
            elif (
                isinstance(self._live.stateful[key], torch.optim.Optimizer)
                and "param_groups" in node
            ):
                self._groups_of[key] = (*path, "param_groups"), node["param_groups"]
        if isinstance(node, str):
            yield node
            return
        for name, child in children(node):
            yield from self._checked((*path, name), child)

    def _check_module(self, key: str, saved: Mapping[str, Any]) -> None:
        live = self._live.states[key]
        changes = [f"{name} is new" for name in live if name not in saved]
        changes += [f"{name} is gone" for name in saved if name not in live]
        for name in filter(live.__contains__, saved):
            was = isinstance(saved[name], str) and self._source.describe(saved[name])
            if was and was[0] != (shape := tuple(getattr(live[name], "shape", ()))):
                changes.append(f"{name} has the shape {list(shape)} and had {list(was[0])}")
        if changes:
            more = f", and {len(changes) - _MOST_NAMED:,} more" * (len(changes) > _MOST_NAMED)
            named = ", ".join(changes[:_MOST_NAMED])
            raise SpmdError(f"`{key}` is not the model of the snapshot: {named}{more}")

    def _target(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        own, like = (self._live.tensors.get(k) for k in (key, self._layout["like"].get(key, key)))
        if own is not None and (own.shape, own.dtype) == (shape, dtype):
            return own
        for pattern in (own, like):
            if pattern is not None and pattern.shape == shape:
                return torch.empty_like(pattern.detach(), dtype=dtype)
        if key in self._sharded and like is None:
            raise SpmdError(
                f"`{key}` was a DTensor, and nothing says how to shard it now. Build it in a "
                "%%spmd setup cell, or keep its model too"
            )
        if like is not None and key in self._sharded and is_dtensor(like):
            return like.detach().new_empty(shape, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device="cuda" if key in self._on_gpu else "cpu")

    def _build(self, path: Path, node: Any) -> Any:
        if isinstance(node, str):
            value = self._items[node]
        else:
            value = rebuilt(node, [self._build((*path, n), child) for n, child in children(node)])
        if (key := key_of(path)) not in self._stateful:
            return value
        try:
            self._load(key, self._live.stateful[key], value)
        except SpmdError:
            raise
        except Exception as error:
            raise SpmdError(f"`{key}` did not take its state: {error!r}") from error
        return self._live.stateful[key]

    def _load(self, key: str, live: Any, state: Any) -> None:
        if isinstance(live, torch.Generator):
            live.set_state(state)
        elif isinstance(live, torch.nn.Module):
            own = live.state_dict()  # with the wrappers' names, and the modules' versions
            own.update({name: state[plain_name(live, name)] for name in own})
            live.load_state_dict(own)
        elif isinstance(live, torch.optim.Optimizer):
            live.load_state_dict(state)
        else:
            live.load_state_dict(state)
            # torchdata's loader now makes its iterator, which would later use up a random number.
            live.state_dict()


def _members(groups: list[dict[str, Any]]) -> list[Any]:
    return [group["params"] for group in groups]
