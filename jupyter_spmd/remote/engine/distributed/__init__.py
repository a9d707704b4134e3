"""Wrappers of torch.distributed, which count operations and keep waits interruptible."""
