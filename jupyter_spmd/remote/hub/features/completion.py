"""Choosing the rank that answers Tab and Shift-Tab."""

from __future__ import annotations

import logging
from dataclasses import replace

from ....protocol.completion import Found, Lookup
from ..core import Core
from ..requests import Caller

_log = logging.getLogger(__name__)


async def ask_a_rank(core: Core, lookup: Lookup, _: Caller) -> Found:
    notebook = core.state.notebook  # the code is for these ranks, and never for a script's
    # Healing swaps every reference to a group, and a look-up could be holding one.
    if notebook.recovering or not (living := lookup.ranks & notebook.alive):
        return Found()
    rank = min(living, key=lambda rank: (notebook.ranks[rank].task is not None, rank))
    lookup = replace(lookup, ranks=frozenset({rank}))
    for found in await core.agents.ask(notebook, lookup, Found, lookup.ranks):
        if found.problem:
            _log.error("A look-up failed on rank %d:\n%s", rank, found.problem)
        return found
    return Found()
