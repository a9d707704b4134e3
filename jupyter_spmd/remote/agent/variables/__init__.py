"""Holding a push on a node, and passing it on to other nodes."""
