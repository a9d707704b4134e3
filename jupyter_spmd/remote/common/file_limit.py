"""Room for a socket to each node, or four files for each rank."""

from __future__ import annotations

import contextlib
import resource


def allow_open_files(wanted: int) -> None:
    """As far as the hard limit lets it. The soft one is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a further limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
