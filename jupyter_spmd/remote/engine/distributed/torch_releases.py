"""All that differs between releases of torch. Each choice goes by what this torch has."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_C10D: Any = torch._C._distributed_c10d


def dump_record(backend: str, entries: bool) -> bytes:
    """The Flight Recorder's JSON. gloo and the first NCCL backend each have a function for it."""
    with contextlib.suppress(AttributeError, TypeError):  # `gaps` tells the user
        if backend == "gloo":
            return bytes(_C10D._dump_fr_trace_json(entries, False))
        if backend == "nccl":
            return bytes(_C10D._dump_nccl_trace_json(entries, False))
        return bytes(_C10D._dump_fr_trace_json(entries, False, backend))
    return b"{}"


def has_failed(backend: Any) -> bool:
    return hasattr(backend, "get_error") and backend.get_error().name != "SUCCESS"


def nccl_with(function: str) -> ctypes.CDLL | None:
    """The library that torch calls, if it has that function."""
    for name in (None, "libnccl.so.2"):  # one that was preloaded comes first
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, os.RTLD_NOLOAD), function):
                return library
    return None


def name_the_members(backend: Any) -> None:
    """Up to 2.13, splitting any default group but a process's first would crash without this."""
    if not getattr(backend.options, "global_ranks_in_group", True):
        backend.options.global_ranks_in_group = list(range(backend.size()))


def discard_groups(destroy: Callable[..., None], *groups: dist.ProcessGroup) -> None:
    """Those, or else all. torch 2.6 aborts only NCCL's, and without NCCL it fails to tell."""
    for group in groups or [c10d._get_default_group()]:
        given = [group] if groups else []
        with contextlib.suppress(NameError):
            c10d._abort_process_group(*given)
        if group in c10d._world.pg_map:
            destroy(*given)


def forget_meshes() -> None:
    """A new mesh equals an old one of its shape, so caches would hand out the old one's groups."""
    if meshes := sys.modules.get("torch.distributed.device_mesh"):
        meshes._mesh_resources.__init__()
    if tensors := sys.modules.get("torch.distributed.tensor"):
        tensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", bool)()  # from 2.10
        # A new rank makes one at its first random operation, which may be a collective.
        vars(sys.modules["torch.distributed.tensor._random"])["_rng_tracker"] = None


def forget_compiled() -> None:
    """Compiled code holds its model and its groups. A reset would import Inductor for nothing."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and getattr(getattr(frames, "input_codes", None), "seen", True):
        torch.compiler.reset()


def reset_stage(stage: Any) -> None:
    """What a step that was cut short leaves in a pipeline's stage."""
    # Older stages exchange inferred shapes only once, so those that have would not take part.
    inputs = getattr(stage, "inputs_meta", None) or ()
    if hasattr(stage, "_outputs_meta") and any(getattr(each, "is_meta", False) for each in inputs):
        stage.inputs_meta = stage._outputs_meta = None
    # From 2.15, a receive has a buffer only while it runs, and refuses to start with one.
    for receives in (*stage.args_recv_info.values(), *stage.grad_recv_info.values()):
        for receive in receives:
            if hasattr(receive, "take_buffer"):
                receive.buffer = None


def fsdp_groups(state: Any) -> list[Any]:
    """A module has had several since 2.12."""
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def reset_fsdp(root: Any) -> None:
    """Forget the step that an FSDP2 model is in. Nothing may be running on the GPU."""
    groups = [group for state in root._state_ctx.all_states for group in fsdp_groups(state)]
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    for group in groups:
        group._all_gather_result = None  # waiting for it would raise
    for parameter in parameters:  # optimizer.zero_grad() does not reach these
        if "unsharded_accumulated_grad" in vars(parameter):  # from 2.15, a name for the next
            parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
    # Later releases drop these too, but a rank that is a step behind needs them to catch up.
    gradients = [parameter.sharded_param.grad for parameter in parameters]
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
    else:
        _reset_fsdp_before_2_13(root, groups)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if parameter.sharded_param.grad is not gradient:
            parameter.sharded_param.grad = gradient


def _reset_fsdp_before_2_13(root: Any, groups: list[Any]) -> None:
    context, idle = root._state_ctx, type(root._training_state).IDLE
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    _empty(root._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")
    _empty(root._comm_ctx, "post_forward_order")
    for state in context.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
    for group in groups:
        group._training_state = idle
        _empty(group, "_post_reduce_event", "_reshard_after_forward_event", "_all_reduce_state")
        _empty(group, "_partial_reduce_output", "_post_forward_indices")
        group._to_sharded()


def _empty(holder: Any, *names: str) -> None:
    for name in vars(holder).keys() & names:
        setattr(holder, name, [] if isinstance(getattr(holder, name), list) else None)
