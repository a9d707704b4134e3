"""Asking for nodes, watching the job, and ending it."""
