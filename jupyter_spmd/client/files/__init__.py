"""Syncing and fetching files, and forwarding ports."""
