"""The hub's answer to %spmd_status, the widget and the side panel."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace

from ....protocol.events import RankState
from ....protocol.messages import GetStatus, RankStatus, StatusReport, group_ranks
from ....protocol.snapshots import SnapshotInfo
from ....protocol.usage import pool
from ...common.stacks import describe_place
from ..core import Core
from ..rank_set import Life
from ..recovery.coordinator import Recovery
from ..refusals import explain_pause
from ..requests import Caller


async def gather_status(
    core: Core,
    recovery: Recovery,
    snapshot: Callable[[], SnapshotInfo | None],
    request: GetStatus,
    _: Caller,
) -> StatusReport:
    rank_set, agents = core.state.current, core.agents
    coordinator = recovery.of(rank_set)
    if request.pooled:
        by_node = await agents.ask(rank_set, request, StatusReport)
        return StatusReport((), pooled=pool([report.usage() for report in by_node]))
    wanted = rank_set.running and request.places
    looking = coordinator.probe(in_detail=request.stacks) if wanted else asyncio.sleep(0, {})
    reports, seen = await asyncio.gather(agents.ask(rank_set, GetStatus(), StatusReport), looking)
    reported = {status.rank: status for report in reports for status in report.ranks}
    silence = "its node is not answering" if rank_set.life is Life.READY else "starting"
    ranks = []
    for at, rank in enumerate(rank_set.ranks):
        status = reported.get(at) or RankStatus(
            at, agents.names[rank_set.node_of(at)], rank.state, detail=silence
        )
        if rank.stop:
            post_mortem = rank.failure if rank.task and not rank.task.is_cell else None
            has_failed = rank.outcome is RankState.FAILED
            why = f": {post_mortem.summary}" if post_mortem and has_failed else ""
            status = replace(status, detail=f"at {rank.stop.where}{why}")
        elif rank.task and at in seen:
            status = replace(status, detail=describe_place(seen[at].call, seen[at].line))
        elif rank.failure and not rank.task:
            status = replace(status, detail=rank.failure.summary)
        ranks.append(replace(status, state=rank.state))
    if not request.stacks:
        sources = (seen[at].source if at in seen else "" for at in range(len(ranks)))
        return StatusReport(
            tuple(ranks), sources=tuple(sources) if seen else (), snapshot=snapshot()
        )
    moving = frozenset(at for at, rank in enumerate(rank_set.ranks) if rank.task and not rank.stop)
    notes = [coordinator.describe(seen, moving) if seen else ""]
    if rank_set.is_script:
        notes.append("These are the script's ranks. The notebook's are back with its next cell.")
    notes += (explain_pause(rank_set, task) for task in rank_set.running_tasks())
    report = StatusReport(tuple(ranks), "\n".join(filter(None, notes)), snapshot=snapshot())
    return replace(report, ranks=(), groups=group_ranks(ranks)) if request.grouped else report
