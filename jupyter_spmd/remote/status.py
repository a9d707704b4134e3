"""The hub's answer to %spmd_status."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from ..protocol.messages import GetStatus, RankStatus, StatusReport
from .fleet import Fleet
from .recovery.supervisor import Supervisor
from .stacks import describe_place
from .world import World


async def gather_status(world: World, fleet: Fleet, supervisor: Supervisor) -> StatusReport:
    looking = supervisor.look(in_detail=True) if world.busy else asyncio.sleep(0, {})
    reports, seen = await asyncio.gather(fleet.ask(GetStatus(), StatusReport), looking)
    reported = {status.rank: status for report in reports for status in report.ranks}
    ranks = []
    for at, rank in enumerate(world.ranks):
        status = reported.get(at) or RankStatus(
            at, fleet.node_of(at), rank.state, detail="its node is not answering"
        )
        if rank.task and at in seen:
            status = replace(status, detail=describe_place(seen[at].call, seen[at].line))
        elif rank.failure and not rank.task:
            status = replace(status, detail=rank.failure.summary)
        ranks.append(replace(status, state=rank.state))
    busy = frozenset(status.rank for status in ranks if status.state.busy)
    return StatusReport(tuple(ranks), supervisor.describe(seen, busy) if seen else "")
