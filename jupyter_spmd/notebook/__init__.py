"""The magics and what they display."""
