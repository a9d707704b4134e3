"""What the tests of four shared ranks start from."""

PRELUDE = """
    %%spmd
    import os, time, torch, torch.distributed as dist
    if dist.is_initialized():
        dist.destroy_process_group()
    def total(group=None):
        value = torch.tensor([rank + 1.0])
        dist.all_reduce(value, group=group)
        return value.item()
"""
