"""Starting, watching and cancelling a job, under SLURM or on this machine."""
