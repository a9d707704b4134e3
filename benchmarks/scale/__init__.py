"""How jupyter_spmd holds up as ranks, lines and cells grow: `python -m benchmarks.scale`."""
