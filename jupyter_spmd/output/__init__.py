"""Turning the output of many ranks into one log. Nothing here does I/O."""
