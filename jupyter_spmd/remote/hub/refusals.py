"""Checking that ranks can do what is asked, and saying why not. Pure functions."""

from __future__ import annotations

from collections.abc import Iterable

from ...output.wording import CHECKING_GROUPS, after_a_loss
from ...protocol.errors import Code, SpmdError
from ...protocol.events import TaskKind
from ...protocol.ranks import Ranks, format_ranks, name_ranks
from .rank_set import DEBUGGABLE, Life, RankSet
from .tasks import TaskRecord

RESTARTING = "The ranks are still restarting. Try again in a moment."


def check_ready(rank_set: RankSet) -> None:
    if rank_set.life is not Life.READY:
        raise SpmdError(RESTARTING)


def check_alive(rank_set: RankSet, ranks: Ranks) -> None:
    if max(ranks) >= len(rank_set.ranks):
        if rank_set.is_script:
            raise SpmdError(f"The script has only {name_ranks(range(len(rank_set.ranks)))}.")
        raise SpmdError("Nothing was run: the ranks were restarted. Run %allocate to re-attach.")
    if dead := ranks & rank_set.dead:
        raise SpmdError(f"Nothing was run: {explain_death(rank_set, dead)}")


def check_idle(rank_set: RankSet) -> None:
    check_not_recovering(rank_set)
    check_free(rank_set, range(len(rank_set.ranks)))


def check_not_recovering(rank_set: RankSet) -> None:
    if rank_set.recovering:
        raise SpmdError(f"Nothing was run yet. {CHECKING_GROUPS} Try again in a moment.")


def check_free(rank_set: RankSet, ranks: Iterable[int]) -> None:
    for rank in sorted(ranks) if rank_set.running else ():
        if task := rank_set.ranks[rank].task:
            raise SpmdError(
                f"Nothing was run: {task.title} is still running on {name_ranks(task.busy)}. "
                f"{_way_out(rank_set, task)}",
                code=Code.BUSY,
            )


def check_no_visit(rank_set: RankSet, ranks: Ranks) -> None:
    for visit in rank_set.visits.values():
        if busy := visit.busy & ranks:
            raise SpmdError(
                f"Nothing was run: {visit.title} is still running beside the loop on "
                f"{name_ranks(busy)}. %spmd_status shows where."
            )


def check_can_pause(rank_set: RankSet, task: TaskRecord) -> None:
    if not task.is_cell:
        check_free(rank_set, task.busy)
    if stopped := task.busy & (rank_set.prompting | rank_set.in_debugger):
        raise SpmdError(
            f"Nothing was run: {task.title} waits at a prompt on {name_ranks(stopped)}, so it "
            f"takes no step. `%debug_rank {min(stopped)}` or %spmd_output answers it, and at=now "
            "works meanwhile.",
            code=Code.BUSY,
        )


def _way_out(rank_set: RankSet, task: TaskRecord) -> str:
    if task.kind is TaskKind.DEBUG:
        return "Leave it with q."
    if rank_set.is_script and task.interrupted:
        return "%spmd_interrupt kills the script, and the notebook's variables stay."
    way = (
        f"`%spmd_output cell={task.cell}` follows it, and %spmd_interrupt interrupts it. "
        "`%spmd at=now` and `%spmd at=step` run code beside it."
    )
    if not task.is_cell or task.interrupted:
        way = (
            "%spmd_status shows where. If it never ends, "
            "%spmd_restart gives fresh ranks, without the variables."
        )
    return f"{explain_pause(rank_set, task)} {way}".lstrip()


def explain_pause(rank_set: RankSet, task: TaskRecord) -> str:
    prompting = rank_set.prompting & task.busy if task.is_cell else set()
    if stopped := [rank for rank in prompting if rank_set.ranks[rank].stop]:
        return f"`%debug_rank {min(stopped)}` opens pdb, which has stopped {name_ranks(stopped)}."
    if prompting:
        return f"Input is wanted on {name_ranks(prompting)}: %spmd_output asks for it."
    return ""


def explain_death(rank_set: RankSet, dead: Ranks) -> str:
    failure = rank_set.ranks[min(dead)].failure
    assert failure is not None
    alive, first = rank_set.alive, f"rank {min(dead)}" if len(dead) > 1 else "it"
    rescue = f"The others keep their variables and run ranks={format_ranks(alive)} cells. "
    return (
        f"{name_ranks(dead)} died ({first} {failure.summary}). "
        f"{rescue if alive else ''}{after_a_loss(rank_set.can_resume)}"
    )


def post_mortem_ranks(rank_set: RankSet, wanted: int) -> Ranks:
    """All ranks that have a failure's frames. It refuses if the wanted one has none."""
    failed, cause = rank_set.ranks_in(*DEBUGGABLE), rank_set.root_cause()
    with_frames = frozenset(r for r in failed if (f := rank_set.ranks[r].failure) and f.lines)
    if wanted in with_frames:
        return with_frames
    if wanted in failed and rank_set.is_script and (failure := rank_set.ranks[wanted].failure):
        raise SpmdError(f"The script left no frames on rank {wanted}: {failure.summary}")
    if wanted in failed:
        raise SpmdError(
            "The cell ended before any of its code ran, or as it waited for the GPU after its "
            "last line, so there are no frames to debug."
        )
    hint = "A failure is kept until the next cell runs on that rank."
    if cause is not None:
        hint = f"That cell failed on {name_ranks(failed)}: try %debug_rank {cause}."
    raise SpmdError(f"Rank {wanted} is idle, and its last cell did not fail. {hint}")
