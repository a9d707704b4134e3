"""The hub process: one for each allocation. It holds the state, and outlives the notebook."""
