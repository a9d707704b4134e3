"""What a healing should do, and what the user is told about it. Pure functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ....output.stacks import group_stacks
from ....output.wording import after_a_loss
from ....protocol.ranks import Ranks, name_ranks, ranks_by_value
from ...messages.recovery import HealPlan, Inspection
from . import advice, diagnosis
from .detector import Unblock
from .diagnosis import CountersByRank, Seen

_HEALED = "The process groups were healed, and the variables kept."
_READABLE = "The variables can still be read and saved."
_SHARDS = (
    "But a sharded model or optimizer cannot be gathered or saved whole without its groups, and a "
    "dead rank's shards are lost."
)
FAILED = f"Healing failed; the job's log says why. {_READABLE} %spmd_restart gives fresh ranks."
_HOLDS_THE_GIL = (
    "If it waits for the GPU, as .numpy(force=True) and a GPU scalar as an index do, it cannot",
    "be released. Interrupt to free the other ranks, save from them, and run %spmd_restart.",
)
_ABORT_HANGS = ("NCCL's abort has not returned. If it never does, run %spmd_restart.",)


def plan_healing(all_counters: CountersByRank, dead: Ranks, rebuild: bool) -> HealPlan:
    return HealPlan(
        rebuild,
        rebuild or any(counters.mid_step for counters in all_counters.values()),
        diagnosis.partial_groups(all_counters),
        max((counters.group_count for counters in all_counters.values()), default=0),
        next(_obstacles(all_counters, dead), "") if rebuild else "",
    )


def _obstacles(all_counters: CountersByRank, dead: Ranks) -> Iterator[str]:
    if dead:
        yield f"{name_ranks(dead)} died"
    if lost := [rank for rank, counters in all_counters.items() if counters.gpu_error]:
        yield f"CUDA failed on {name_ranks(lost)}"
    yield from (counters.unhealable for counters in all_counters.values() if counters.unhealable)
    if hung := [rank for rank, counters in all_counters.items() if counters.aborting]:
        yield f"NCCL's abort has not returned on {name_ranks(hung)}"
    if busy := [rank for rank, counters in all_counters.items() if counters.gpu_busy]:
        yield f"the GPU has not finished its work on {name_ranks(busy)}"


def got_stuck(ranks: Ranks) -> str:
    return f"{name_ranks(ranks)} got stuck" if ranks else ""


def notes(
    plan: HealPlan,
    before: CountersByRank,
    has_groups: bool,
    found: Mapping[int, Inspection],
    unblocking: Unblock,
    ran: Ranks,
    can_resume: bool = False,
) -> list[str]:
    """`before` are the counters from before the healing, and `ran` the ranks of a failed task."""
    had_groups = any(
        not each.destroyed for counters in before.values() for each in counters.per_group
    )
    said = []
    if had_groups and plan.hopeless:
        said.append(f"The process groups cannot be healed: {plan.hopeless}. {_READABLE}")
        if any(inspection.sharded for inspection in found.values()):
            said.append(_SHARDS)
    elif had_groups and plan.rebuild:
        said.append(_healed(plan, has_groups))
    if partial := [rank for rank, inspection in found.items() if inspection.lost_own_group]:
        said.append(
            f"The process group on {name_ranks(partial)} was destroyed: only one that has all "
            "ranks, under their own numbers, can be healed. Initialise it again."
        )
    said += (about_gpus := list(_about_gpus(before)))
    if about_gpus or (had_groups and plan.hopeless):
        said.append(after_a_loss(can_resume))
    blind = unblocking.misled.union(rank for rank in before if before[rank].stepped_after_abort)
    affected = unblocking.affected.union(
        blind, (r for r in before if before[r].lost_untracked_work)
    )
    said += advice.about_queued_work(affected.intersection(before), blind)
    if ran or blind:
        said += advice.advise(
            {r: before[r] for r in (ran | blind) & before.keys()}, found, affected, blind
        )
    if (plan.reset or ran) and not plan.hopeless:
        said += advice.gradient_advice(found)
    return said


def is_reassuring(said: list[str]) -> bool:
    """Whether a user who has interrupted a background cell need not be stopped to read it."""
    return said in ([], [_HEALED])


def _healed(plan: HealPlan, has_groups: bool) -> str:
    if not has_groups:
        return "Only some ranks had a process group, so it was destroyed. Initialise it again."
    if plan.drop:
        return f"{_HEALED} Groups that only some of their ranks had were destroyed."
    return _HEALED


def _about_gpus(all_counters: CountersByRank) -> Iterator[str]:
    errors = {
        rank: counters.gpu_error for rank, counters in all_counters.items() if counters.gpu_error
    }
    for error, ranks in ranks_by_value(errors).items():
        yield (
            f'After "{error}", {name_ranks(ranks)} cannot use CUDA again, and the tensors on the '
            "GPU there are lost. What is on the CPU or on other ranks can be saved. To find the "
            "line, run the code on the CPU or with CUDA_LAUNCH_BLOCKING=1."
        )
    if busy := [rank for rank, counters in all_counters.items() if counters.gpu_busy]:
        yield (
            f"The GPU is still busy on {name_ranks(busy)}, so reading a tensor there may wait for "
            "good. What is on the CPU can be saved."
        )


def describe_stacks(seen: Seen, ranks: Ranks, uses_gpus: bool) -> str:
    """The stacks of busy ranks, grouped, and whom they wait for."""
    unmatched = diagnosis.waits(diagnosis.counters_of(seen))
    stacks: dict[int, tuple[str, ...]] = {}
    for rank in ranks:
        if rank not in seen:
            stacks[rank] = ("its node is not answering",)
            continue
        lines, counters = seen[rank].stack, seen[rank].counters
        if seen[rank].is_draining:
            lines = ("at the cell's end, until its GPU has finished",)
        if counters and counters.aborting:
            lines += _ABORT_HANGS
        elif rank in unmatched:
            lines += (f"waiting for {name_ranks(unmatched[rank][0].peers)}",)
        elif uses_gpus and not counters:
            lines += _HOLDS_THE_GIL
        stacks[rank] = lines
    return group_stacks(stacks)
