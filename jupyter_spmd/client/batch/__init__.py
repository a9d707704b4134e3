"""Submitting a script as a batch job, with a snapshot of its code."""
