"""Making a rank's groups again, under their old names and in their old places."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ....protocol.errors import SpmdError
from ...messages.recovery import HealPlan
from ..distributed import backends, torch_releases
from ..distributed.group_hooks import Groups
from ..distributed.op_counters import group_key
from ..runtime.swap_references import replace_everywhere
from .reset_models import Ddp, find_models


@dataclass(frozen=True)
class _Recipe:
    old: dist.ProcessGroup
    name: Any
    description: str
    members: list[int]
    backend: str
    timeout: timedelta
    options: Any
    tag: str | None
    device: torch.device | None


def rebuild(groups: Groups, plan: HealPlan) -> list[dist.ProcessGroup]:
    """Returns the old groups, to be dropped last: Python lets go of the GIL while they end."""
    old, epoch = list(c10d._world.pg_map), groups.trackers.epoch
    recipes = [_recipe(group, groups.trackers.timeout_of(group)) for group in old] if epoch else []
    kept = [r for r in recipes if group_key(epoch, r.name, r.members) not in plan.drop]
    _discard_all(groups)
    groups.begin_epoch()
    if not kept or kept[0] is not recipes[0]:  # no group outlasts the default one
        return old
    with groups.connections.opening():
        made = [_make_default(groups, kept[0])]
        # With a bound device, torch would split the default group, which needs every rank.
        made[0].bound_device_id = None
        made += (_make_subgroup(recipe, groups.rank) for recipe in kept[1:])
        made[0].bound_device_id = kept[0].device
    c10d._world.group_count = plan.group_count
    pairs = [(recipe.old, new) for recipe, new in zip(kept, made, strict=True)]
    retired = frozenset(old)  # which the swap leaves alone, unlike a list
    replace_everywhere(pairs, vars(c10d), old, recipes, retired, groups)
    return list(retired)


def forget(groups: Groups) -> None:
    """Leave the rank as if it had never had any. They have been aborted."""
    _discard_all(groups)
    groups.begin_epoch(tracked=False)
    torch_releases.forget_meshes()


def _discard_all(groups: Groups) -> None:
    if c10d._world.pg_map:
        aborted = list(groups.trackers)
        torch_releases.discard_groups(groups.plain_destroy)
        for tracker in aborted:
            tracker.kind.dispose(tracker.backend)
    c10d._world.group_count = 0
    groups.trackers.close_destroyed()
    groups.trackers.destroyed = []


def rebuild_some(groups: Groups, plan: HealPlan) -> list[dist.ProcessGroup]:
    """Those that lie within the plan's scope. The default group and all others stay in use."""
    assert plan.scope
    trackers, default = groups.trackers, c10d._get_default_group()
    old = [g for g, members in c10d._world.pg_group_ranks.items() if plan.scope >= members.keys()]
    recipes = [_recipe(group, trackers.timeout_of(group)) for group in old]
    kept = [r for r in recipes if group_key(trackers.epoch, r.name, r.members) not in plan.drop]
    aborted = [tracker for tracker in trackers if plan.scope.issuperset(tracker.members)]
    if old:
        torch_releases.discard_groups(groups.plain_destroy, *old)
    for tracker in aborted:
        tracker.kind.dispose(tracker.backend)
    trackers.note_rebuilt(recipe.name for recipe in recipes)
    device, default.bound_device_id = default.bound_device_id, None  # as in `rebuild`
    try:
        with groups.connections.opening():
            made = [_make_subgroup(recipe, groups.rank, f"{groups.task}/") for recipe in kept]
    finally:
        default.bound_device_id = device
    pairs = [(recipe.old, new) for recipe, new in zip(kept, made, strict=True)]
    retired = frozenset(old)
    replace_everywhere(pairs, vars(c10d), old, recipes, retired, groups)
    return list(retired)


def hand_over(old: dist.ProcessGroup) -> None:
    """Move whatever holds a default group that was destroyed to the one that follows it."""
    replace_everywhere([(old, c10d._get_default_group())])
    for model in find_models():
        if isinstance(model, Ddp) and model.is_in_use:
            with contextlib.suppress(SpmdError, AttributeError):  # its next use says what is wrong
                model.reset()


def _recipe(group: dist.ProcessGroup, timeout: timedelta) -> _Recipe:
    found = backends.backends_of(group)
    if unknown := [kind.name for kind in found if not kind.healable]:
        raise SpmdError(f"a group uses the {unknown[0]} backend")
    options = (kind.options_like(backend) for kind, backend in found.items())
    tag = c10d._world.pg_to_tag[group]
    return _Recipe(
        group,
        group.group_name,
        group.group_desc,
        list(c10d._world.pg_group_ranks[group]),
        c10d._world.pg_map[group][0],
        timeout,
        next(filter(None, options), None),
        tag.removeprefix("user:") if tag.startswith("user:") else None,
        group.bound_device_id,
    )


def _make_default(groups: Groups, recipe: _Recipe) -> dist.ProcessGroup:
    store = groups.connections.connect_to_store()
    store.set_timeout(recipe.timeout)
    excepthook = sys.excepthook  # torch wraps it once more on every call
    groups.plain_init(
        recipe.backend,
        timeout=recipe.timeout,
        world_size=groups.world_size,
        rank=groups.rank,
        store=dist.PrefixStore(f"spmd/healed/{groups.trackers.epoch}", store),
        pg_options=recipe.options,
        device_id=recipe.device,
    )
    sys.excepthook = excepthook
    return c10d._get_default_group()


def _make_subgroup(recipe: _Recipe, rank: int, prefix: str = "") -> dist.ProcessGroup:
    helper: Any = c10d._new_process_group_helper
    group: dist.ProcessGroup = helper(
        len(recipe.members),
        recipe.members.index(rank),
        recipe.members,
        recipe.backend,
        dist.PrefixStore(f"{prefix}{min(recipe.members)}", c10d._get_default_store()),
        recipe.name,
        backend_options=recipe.options,
        timeout=recipe.timeout,
        pg_tag=recipe.tag,
        device_id=recipe.device,
        group_desc=recipe.description,
    )[0]
    c10d._world.pg_group_ranks[group] = {member: at for at, member in enumerate(recipe.members)}
    return group
