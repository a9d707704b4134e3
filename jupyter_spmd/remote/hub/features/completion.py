"""The hub's part: choosing the rank that answers."""

from __future__ import annotations

import sys
from dataclasses import replace

from ....protocol.completion import Found, Lookup
from ....protocol.events import RankState
from ..agents import Agents
from ..state import HubState


async def ask_a_rank(lookup: Lookup, world: HubState, agents: Agents) -> Found:
    # Healing swaps every reference to a group, and a look-up could be holding one.
    ranks = world.aside or world.ranks  # the code is for the notebook's, and never for a script's
    alive = {at for at, rank in enumerate(ranks) if rank.state is not RankState.DEAD}
    if world.recovering or not (living := lookup.ranks & alive):
        return Found()
    rank = min(living, key=lambda rank: (ranks[rank].task is not None, rank))
    found = await agents.ask_one(rank, replace(lookup, ranks=frozenset({rank})))
    if not isinstance(found, Found):
        return Found()
    if found.problem:
        print(f"A look-up failed on rank {rank}:\n{found.problem}", file=sys.stderr, flush=True)
    return found
