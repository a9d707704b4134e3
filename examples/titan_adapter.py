"""TorchTitan 0.3.0's trainer, with stand-ins for what it cannot do on a CPU or on torch 2.13.

It takes the arguments of `torchtitan.train`, under torchrun or %spmd_run alike.
"""

import importlib
import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # before any placeholder for triton, which it would take for the real one
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_block_mask, create_mask


def use_the_cpu_as_device() -> None:
    from torchtitan.tools import utils

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    utils.device_type, utils.device_module = "cpu", torch.cpu
    torch.cpu.get_device_name = lambda device: "CPU"
    torch.cpu.get_device_properties = lambda device: SimpleNamespace(total_memory=memory)
    torch.cpu.memory_stats = lambda device: {"reserved_bytes.all.peak": 0}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None


def import_without_triton() -> None:
    """Only kernels for expert parallelism use it, but every model imports them."""
    sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock()
    try:
        importlib.import_module("torchtitan.distributed.minimal_async_ep.kernels")
    finally:
        del sys.modules["triton"], sys.modules["triton.language"]


def attend_without_flex() -> None:
    """FlexAttention has no backward pass on the CPU. The mask stays the same."""
    from torchtitan.models.common import attention

    def attend(q, k, v, *, block_mask, scale, enable_gqa, **_):
        batch, _, length, _ = q.shape
        mask = create_mask(block_mask.mask_mod, batch, 1, length, length, q.device)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
        return out, None

    attention.FlexAttention._compiled_flex_attn = attend
    attention._compiled_create_block_mask = create_block_mask


def reduce_by_plain_sums() -> None:
    """gloo has no PREMUL_SUM."""
    plain = FSDPModule.set_gradient_divide_factor

    def set_factor(module, factor):
        plain(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor


def keep_the_first_timeouts() -> None:
    """Shortening them takes a GPU barrier, and a call that torch 2.13 lacks."""
    from torchtitan.distributed import utils

    utils.set_pg_timeouts = lambda **_: None


if __name__ == "__main__":
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        use_the_cpu_as_device()
    if not find_spec("triton"):
        import_without_triton()
    if on_cpu:
        attend_without_flex()
        reduce_by_plain_sums()
    if on_cpu or not hasattr(torch.distributed, "set_timeout"):
        keep_the_first_timeouts()
    importlib.import_module("torchtitan.train").main()
