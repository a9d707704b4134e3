"""The notebook's side of `%%spmd setup`, %spmd_keep and %spmd_resume."""
