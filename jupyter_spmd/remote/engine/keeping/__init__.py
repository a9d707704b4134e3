"""A rank's part in %spmd_keep and %spmd_resume. Only `keeper.py` is imported without torch."""
