"""The Python API: an allocation, as seen from the notebook."""
