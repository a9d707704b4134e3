"""Freeing stuck ranks and healing their process groups. Every private call of torch is in here.

In the hub: `supervisor`, which acts on `diagnosis` and `advice`. In a rank: `rank` and the rest.
"""
