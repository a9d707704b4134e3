"""A rank's part in %spmd_diff and %spmd_profile."""
