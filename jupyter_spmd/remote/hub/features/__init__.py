"""The hub's part in each feature."""
