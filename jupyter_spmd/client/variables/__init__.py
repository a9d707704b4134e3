"""Pulling variables from the ranks, and pushing them there."""
