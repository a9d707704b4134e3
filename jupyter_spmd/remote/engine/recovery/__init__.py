"""A rank's part in recovery: answering probes, leaving a wait, and healing its groups."""
