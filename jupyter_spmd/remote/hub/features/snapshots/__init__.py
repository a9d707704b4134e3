"""The hub's part in %spmd_keep and %spmd_resume."""
