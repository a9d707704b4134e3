"""`%spmd_run`: a second set of engines, which stands in for the notebook's until its next cell."""
