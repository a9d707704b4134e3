"""What the status bar and the side panel show, as JSON of a bounded size."""

from __future__ import annotations

from collections.abc import Iterable

from ...client.connection.job_link import JobLink
from ...client.session import Session
from ...jobs.job import Job
from ...output.wording import without_colour
from ...protocol.events import BLAME, RankState
from ...protocol.messages import StatusReport
from ...protocol.ranks import format_ranks, ranks_by_value
from .channel import Json

MAX_PLACES = 100
MAX_TEXT_CHARS = 200
_MOST_TELLING_FIRST = (*BLAME, RankState.PAUSED, RankState.RUNNING, RankState.WAITING)
_ORDER = tuple(dict.fromkeys((*_MOST_TELLING_FIRST, *RankState)))


def describe_allocation(link: JobLink | None) -> Json:
    """The allocation or, if there is none, how the last one ended. This asks nothing of anyone."""
    connection = link.last_connection if link else None
    if link and link.ended:
        return {"allocation": None, "ending": link.ended.partition("\n")[0]}
    if not (link and connection):
        return {"allocation": None, "ending": ""}
    job = link.job
    if connection.ending:
        return {"allocation": None, "ending": f"{job.title} has ended: {connection.ending}."}
    allocation = _names(job) | {
        "ranks": link.world_size,
        "nodes": len(link.nodes),
        "deadline": link.monitor.limit.deadline,
        "limitKnown": link.monitor.limit.is_known,
        "connected": connection.is_up,
        "taken": link.is_taken,
    }
    return {"allocation": allocation, "ending": ""}


def describe_waiting(session: Session) -> Json:
    """What the kernel is waiting for: a job's start, a cell's end or an answer."""
    job, frontend = session.awaited, session.ui.frontend
    progress, prompt = _shorten(frontend.progress_text), frontend.prompt
    return {
        "pending": job and _names(job) | {"queued": job.was_queued, "text": progress},
        "following": frontend.is_following,
        "prompt": prompt and {"text": _shorten(prompt[0]), "secret": prompt[1]},
    }


def _names(job: Job) -> Json:
    name = (
        f"Job {job.id}" if job.record.has_slurm else "Local" if job.record.local else job.site.name
    )
    return {"id": job.record.id, "name": name, "title": job.title}


def describe_ranks(report: StatusReport) -> Json:
    """Lists are by rank. Ranks at the same place share one entry in `places`."""
    ranks, sources = report.ranks, dict(enumerate(report.sources))
    by_node = ranks_by_value({status.rank: status.node for status in ranks})
    by_state = ranks_by_value({status.rank: status.state.value for status in ranks})
    by_place = ranks_by_value({s.rank: (s.state, s.detail, sources.get(s.rank, "")) for s in ranks})
    places = sorted(by_place, key=lambda place: _ORDER.index(place[0]))
    return {
        "nodes": [[name, format_ranks(members)] for name, members in by_node.items()],
        "states": {state: format_ranks(members) for state, members in by_state.items()},
        "places": [
            {
                "ranks": format_ranks(by_place[state, detail, source]),
                "state": state.value,
                "detail": _shorten(detail),
                "source": _shorten(source),
            }
            for state, detail, source in places[:MAX_PLACES]
        ],
        "placesLeftOut": max(0, len(places) - MAX_PLACES),
        "memory": _in_units((status.memory for status in ranks), 2**20),
        "gpuUse": _in_units((status.gpu_use for status in ranks), 1),
        "gpuMemory": _in_units((status.gpu_memory for status in ranks), 2**20),
        "snapshot": (it := report.snapshot)
        and {"step": it.step, "age": int(it.age), "job": it.job},
    }


def _shorten(text: str) -> str:
    text = without_colour(text).strip()
    return text if len(text) <= MAX_TEXT_CHARS else text[: MAX_TEXT_CHARS - 1] + "…"


def _in_units(amounts: Iterable[int | None], unit: int) -> list[int | None]:
    """Empty if none is known."""
    rounded = [None if amount is None else round(amount / unit) for amount in amounts]
    return rounded if any(amount is not None for amount in rounded) else []
