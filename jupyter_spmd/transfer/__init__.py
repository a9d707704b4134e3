"""Moving bytes between the notebook and the nodes. Both halves use it."""
