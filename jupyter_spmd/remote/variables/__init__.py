"""Pulls and pushes: the parts of a rank, an agent and the hub."""
