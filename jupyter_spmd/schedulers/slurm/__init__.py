"""SLURM's commands."""
