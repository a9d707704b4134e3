"""Putting parallel models back to the start of a step, after one was cut short."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ....protocol.errors import SpmdError
from ....protocol.ranks import Ranks
from ..distributed import torch_releases
from ..patches import Torch
from . import instances


class Model:
    """One model, of the kind that `constructor` makes."""

    constructor: Torch
    sharded = True

    def __init__(self, found: Any) -> None:
        self.found = found

    def is_mid_step(self) -> bool:
        raise NotImplementedError

    def reset(self) -> None:
        """Runs on every rank at once, after any new groups are in place."""
        raise NotImplementedError

    def lies_within(self, scope: Ranks | None) -> bool:
        """Whether it may be reset on only those ranks."""
        return True

    def align(self) -> None:
        """Runs in place of `reset`, after a failure that has left no model in mid-step."""


class Ddp(Model):
    constructor, sharded = Torch.NEW_DDP, False
    # What was not frozen as each was made. It may be now, as a GAN's discriminator is by turns.
    _trained: ClassVar[WeakKeyDictionary[Any, frozenset[str]]] = WeakKeyDictionary()

    @classmethod
    def install(cls) -> None:
        def noting(build: Any, ddp: DistributedDataParallel) -> Any:
            cls._trained[ddp] = _not_frozen(ddp)
            return build(ddp)

        Torch.DDP_PARAMETERS.wrap(lambda build: lambda ddp: noting(build, ddp))

    @classmethod
    def sync_buffers(cls, identity: str) -> None:
        """An aborted broadcast has left garbage in them, on all ranks but the group's first."""
        for model in map(cls, list(cls._trained)):  # in the order of making, which all ranks share
            if model.is_in_use and model.identity == identity:
                with torch.no_grad():
                    model.found._assign_modules_buffers()
                    model.found._sync_module_buffers(0)

    @property
    def identity(self) -> str:
        """The same on all ranks that hold a replica."""
        group, size = self.found.process_group, sum(p.numel() for p in self.synchronised())
        return f"{group.group_name}/{dist.get_process_group_ranks(group)[0]}/{size}"

    @property
    def is_in_use(self) -> bool:
        """Whether its constructor has ended, and its group is live."""
        live = dist.distributed_c10d._world.pg_map
        return hasattr(self.found, "_comm_hooks") and self.found.process_group in live

    def lies_within(self, scope: Ranks | None) -> bool:
        if not (scope and self.is_in_use):
            return True
        return scope.issuperset(dist.get_process_group_ranks(self.found.process_group))

    def _trained_names(self) -> frozenset[str]:
        names = self._trained.get(self.found)
        unchanged = names and names <= dict(self.found.module.named_parameters()).keys()
        return names if names and unchanged else _not_frozen(self.found)

    def synchronised(self) -> list[torch.Tensor]:
        names = self._trained_names() - set(self.found.parameters_to_ignore)
        return [p for name, p in self.found.module.named_parameters() if name in names]

    @contextlib.contextmanager
    def _frozen_as_at_first(self) -> Iterator[None]:
        named, trained = self.found.module.named_parameters(), self._trained_names()
        changed = [p for name, p in named if p.requires_grad != (name in trained)]
        for parameter in changed:
            parameter.requires_grad ^= True
        try:
            yield
        finally:
            for parameter in changed:
                parameter.requires_grad ^= True

    def is_mid_step(self) -> bool:
        try:
            if hasattr(self.found, "reducer"):
                self.found.reducer._check_reducer_finalized()
        except RuntimeError:
            return True
        return False

    def align(self) -> None:
        """A forward under no_sync or no_grad, on only some ranks, has them skip a broadcast."""
        self.found.require_forward_param_sync = True

    def reset(self) -> None:
        """A new reducer, since the old one's hooks and buckets may differ between ranks."""
        ddp = self.found
        if not hasattr(ddp, "_comm_hooks"):  # its constructor was cut short
            return
        if ddp.mixed_precision or any(
            hasattr(p, "_in_backward_optimizers") for p in ddp.parameters()
        ):
            raise SpmdError("a DDP model uses its own mixed precision or an optimizer in backward")
        builtin_hook = ddp._get_ddp_logging_data().get("comm_hook", "").partition("HookType.")[2]
        ddp._remove_autograd_hooks()
        with self._frozen_as_at_first():
            parameters, sparse = ddp._build_params_for_reducer()
            names = ddp._build_debug_param_to_name_mapping(parameters)
            ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
        ddp._has_rebuilt_buckets, ddp.require_forward_param_sync = False, True
        if ddp.static_graph:
            ddp.static_graph = False
            ddp.find_unused_parameters, unused = False, ddp.find_unused_parameters  # or it warns
            ddp._set_static_graph()
            ddp.find_unused_parameters = unused
        hooks, ddp._comm_hooks = ddp._comm_hooks, []
        for hook, state in hooks:
            _restart_power_sgd(state)
            ddp.register_comm_hook(state, hook)
        if builtin_hook:
            ddp._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, builtin_hook))


def _not_frozen(ddp: Any) -> frozenset[str]:
    return frozenset(name for name, p in ddp.module.named_parameters() if p.requires_grad)


def _restart_power_sgd(state: Any) -> None:
    """Its memory is by bucket, and its count of steps decides which collectives it calls."""
    if hasattr(state, "start_powerSGD_iter"):
        state.iter = 0
        for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
            memory.clear()


class Fsdp2(Model):
    constructor = Torch.NEW_FSDP2

    def is_mid_step(self) -> bool:
        states = (self.found, *torch_releases.fsdp_groups(self.found))
        return self.found._state_ctx.iter_forward_root is not None or any(
            each._training_state.name != "IDLE" for each in states
        )

    def reset(self) -> None:
        """Without this, the next gradients are silently wrong."""
        if self.found._is_root:
            torch_releases.reset_fsdp(self.found)


class Fsdp1(Model):
    constructor = Torch.NEW_FSDP1

    def is_mid_step(self) -> bool:
        state = getattr(self.found, "training_state", None)
        return state is not None and bool(state.name != "IDLE")

    def reset(self) -> None:
        if self.is_mid_step():
            raise SpmdError("a FullyShardedDataParallel (FSDP1) model was stopped in mid-step")


class Pipeline(Model):
    constructor = Torch.NEW_PIPELINE

    _LEFT_OVER = (
        *("_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages"),
        *("backward_counter", "fwd_cache", "bwd_cache", "backward_state", "dw_runner"),
    )

    def _parts(self) -> list[Any]:
        schedule = self.found
        return [schedule, *getattr(schedule, "_stages", [getattr(schedule, "_stage", None)])]

    def is_mid_step(self) -> bool:
        return any(getattr(p, n, None) for p in self._parts() for n in self._LEFT_OVER[:3])

    def reset(self) -> None:
        for part in self._parts():
            for name in self._LEFT_OVER:
                getattr(part, name, []).clear()
        for stage in filter(None, self._parts()[1:]):
            torch_releases.reset_stage(stage)
        # Stages exchange their shapes in the first step, which may have ended on only some.
        for name in vars(self.found):
            if name.startswith("_stage") and name.endswith("_initialized"):
                setattr(self.found, name, False)


class Scaler(Model):
    """On a GPU, the wait that is ended is the scaler's own, after it has unscaled the gradients."""

    constructor, sharded = Torch.NEW_SCALER, False

    def _stages(self) -> set[str]:
        states = getattr(self.found, "_per_optimizer_states", {})
        return {state["stage"].name for state in states.values()}

    def is_mid_step(self) -> bool:
        return bool(self._stages() - {"READY"})

    def reset(self) -> None:
        """Without this, the next step would be taken on gradients that are still scaled."""
        if "STEPPED" in self._stages():
            self.found.update()
        elif self.is_mid_step():
            self.found._per_optimizer_states.clear()


KINDS = (Ddp, Fsdp2, Fsdp1, Pipeline, Scaler)


def find_models() -> list[Model]:
    return [kind(each) for kind in KINDS for each in instances.made_by(kind.constructor)]
