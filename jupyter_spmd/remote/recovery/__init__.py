"""Unblocking stuck ranks and healing their process groups.

In the hub, `coordinator` carries out what the pure `detector` and `outcome` decide. In a rank,
`rank` drives the rest; `backends` and `releases` hold what differs between backends and torches.
"""
