"""Writing job scripts. Pure functions."""
