"""What the tests of four shared ranks start from."""

PRELUDE = """
    %%spmd
    import os, time, torch, torch.distributed as dist
    if dist.is_initialized():
        dist.destroy_process_group()
    def ones(size=1):
        return torch.ones(size, device=device)
    def total(group=None):
        value = torch.full([1], rank + 1.0, device=device)
        dist.all_reduce(value, group=group)
        return value.item()
"""
