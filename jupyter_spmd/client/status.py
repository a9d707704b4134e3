"""The banner and the status table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..output.wording import count, describe_snapshot, duration, size
from ..protocol.events import RankState
from ..protocol.messages import NodeInfo, RankGroup, RankStatus, group_ranks
from ..protocol.ranks import format_ranks
from ..protocol.snapshots import SnapshotInfo
from .connection.job_link import JobLink


@dataclass(frozen=True, repr=False)
class Status:
    """The job's id, the seconds that it has left if it has a limit, and each rank's state."""

    job: str
    time_left: float | None
    ranks: tuple[RankStatus, ...]
    _heading: str
    _stacks: str
    _no_limit: str = "no time limit"
    _snapshot: SnapshotInfo | None = None
    _groups: tuple[RankGroup, ...] = ()  # where only the text is wanted, in place of `ranks`

    def __repr__(self) -> str:
        groups = self._groups or group_ranks(self.ranks)
        rows = [("rank", "node", "state", "memory", ""), *map(_row, groups)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        left = self._no_limit if self.time_left is None else f"{duration(self.time_left)} left"
        kept = [f"Newest snapshot: {describe_snapshot(it)}"] if (it := self._snapshot) else []
        return "\n".join((f"{self._heading}, {left}", *kept, *lines, self._stacks)).rstrip()


def _row(group: RankGroup) -> tuple[str, ...]:
    return (
        format_ranks(group.ranks),
        group.first_node if group.nodes == 1 else count(group.nodes, "node"),
        group.state.value,
        "…".join(dict.fromkeys(map(size, group.memory))),
        group.detail,
    )


def describe_no_limit(link: JobLink) -> str:
    is_known = link.monitor.limit.is_known
    return "no time limit" if is_known else "time limit unknown, as SLURM does not answer"


def heading(link: JobLink) -> str:
    job, record = link.job, link.job.record
    used = len(link.nodes)
    ranks, nodes = count(link.world_size, "rank"), count(used, "node")
    if record.local:
        return f"This machine: {ranks}" + (f" on {used} simulated nodes" if used > 1 else "")
    if record.machine:
        names = ",".join(node.name for node in link.nodes)
        return f"{names}: {ranks} directly on the host{'s' * (used > 1)}, without SLURM"
    names = link.monitor.state.nodes or link.nodes[0].name
    part = f" of the {record.nodes} held" if used < record.nodes else ""
    return f"{job.title}: {ranks} on {nodes}{part} ({names})"


def banner(link: JobLink, found: Status | None, edits: Sequence[str] = ()) -> str:
    """`found` is the state of ranks that were there already, and `edits` their profile's since."""
    record, nodes = link.job.record, link.nodes
    limit, left = link.monitor.state.limit, link.monitor.limit.left
    granted = describe_no_limit(link) if limit is None else f"{duration(limit)} granted"
    if (found or record.step) and left is not None:
        granted += f", {duration(left)} left"
    ending = "at %deallocate"
    if record.linger is not None:
        ending += f", or after {duration(record.linger)} idle with no notebook attached"
    ending += "; the job itself goes on" if record.step else ""
    lines = [
        f"{heading(link)}, {granted}",
        f"  Devices  {_per_node(nodes, lambda node: node.devices)}",
        f"  Python   {_per_node(nodes, _describe_python)}",
        f"  Folder   {_per_node(nodes, lambda node: node.cwd)}",
        f"  Ends     {ending}",
    ]
    if link.routes.is_relayed:
        way = "srun" if record.has_slurm else "a shell"
        lines.insert(
            -1, f"  Link     through {way}, as the site allows no TCP connection to the job"
        )
    if record.profile:
        lines.insert(1, f"  Profile  {record.profile} ({', '.join(record.profile_files)})")
    if snapshot := link.monitor.snapshot:
        lines.append(f"  Snapshot {describe_snapshot(snapshot)}; %spmd_resume goes on from it")
    if edits:
        lines.append(
            f"Warning: the profile has been edited since these ranks started: {'; '.join(edits)}. "
            "To apply that, %deallocate and %allocate again."
        )
    if link.procs < record.gpus:
        lines.append(
            f"Note: each node has {count(link.procs, 'rank')} for its {record.gpus} GPUs. For a "
            f"rank on each GPU, run `%spmd_restart procs={record.gpus}`, or leave procs= and "
            "--ntasks-per-node out."
        )
    if nodes[0].activated and "setup" in record.options and "python" not in record.options:
        lines.append(
            f"Warning: the set-up activated {nodes[0].activated}, which is not the ranks' Python. "
            "To use it, %deallocate and add python=python."
        )
    return "\n".join([_reattached(found), *lines] if found else lines)


def _reattached(found: Status) -> str:
    ranks_in: dict[RankState, list[int]] = {}
    for group in found._groups or group_ranks(found.ranks):
        if group.state not in (RankState.IDLE, RankState.DONE):
            ranks_in.setdefault(group.state, []).extend(group.ranks)
    whose = "The living ranks'" if RankState.DEAD in ranks_in else "The"
    states = ", ".join(f"[{format_ranks(r)}] {state.value}" for state, r in ranks_in.items())
    news = f" Last cell: {states}; see %spmd_status and %spmd_output." if states else ""
    return f"Re-attached. {whose} variables were kept.{news}"


def _describe_python(node: NodeInfo) -> str:
    torch = f"torch {node.torch_version}" if node.torch_version else "no torch"
    return f"{node.python} ({node.python_version}, {torch})"


def _per_node(nodes: Sequence[NodeInfo], describe: Callable[[NodeInfo], str]) -> str:
    names: dict[str, list[str]] = {}
    for node in nodes:
        names.setdefault(describe(node), []).append(node.name)
    if len(names) == 1:
        return next(iter(names))
    return "; ".join(f"{text} on {','.join(where)}" for text, where in names.items())
