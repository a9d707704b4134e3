"""Batch jobs: a script in the queue, with a run folder and no hub."""
