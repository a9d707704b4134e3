"""The names that a model's parts would have without DDP, FSDP, checkpointing or compile."""

from __future__ import annotations

from typing import Any

# By the name of the wrapper's class, so that none has to be imported.
_WRAPPED_AS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def plain_name(model: Any, name: str) -> str:
    """`name` is from `named_parameters()` or `state_dict()`, where some wrappers leave no trace."""
    plain, module = [], model
    for part in name.split("."):
        while (inner := _wrapped_as(module)) and inner != part:
            module = module._modules[inner]
        if not inner:
            plain.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(plain)


def _wrapped_as(module: Any) -> str:
    for kind in type(module).__mro__:
        if (inner := _WRAPPED_AS.get(kind.__name__, "")) and inner in module._modules:
            return inner
    return ""
