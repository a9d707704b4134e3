"""Hosts that have sshd and no SLURM."""
