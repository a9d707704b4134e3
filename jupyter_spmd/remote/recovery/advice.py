"""What a failure has left wrong in the models, which healing does not mend. Pure functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ...protocol.ranks import format_ranks, name_ranks
from .diagnosis import Ledgers
from .reports import Inspection


def advise(ledgers: Ledgers, found: Mapping[int, Inspection], aborted_nccl: bool) -> list[str]:
    """`ledgers` are those of the ranks that ran the cell."""
    notes = []
    steps = {rank: ledger.steps_ended for rank, ledger in ledgers.items()}
    torn = {rank for rank, ledger in ledgers.items() if ledger.steps_begun > ledger.steps_ended}
    # Ranks that are ahead may have stepped on what an aborted collective left behind.
    behind = [rank for rank in sorted(steps.keys() - torn) if steps[rank] == min(steps.values())]
    uneven = len(set(steps.values())) > 1
    if uneven:
        ranks_of = _grouped(steps)
        taken = ", ".join(f"[{format_ranks(ranks_of[n])}] {n}" for n in sorted(ranks_of))
        notes.append(f"The ranks' optimizers are out of step. Steps in this cell: {taken}.")
    if torn:
        notes.append(f"On {name_ranks(torn)}, an optimizer step was stopped halfway.")
    differing = _differing_replicas(found)
    if differing:
        notes.append(f"The replicas of a DDP model now differ: {differing}.")
    if notes:
        sharded = any(inspection.sharded for inspection in found.values())
        if behind and not sharded:
            notes.append(_copy_from(behind[0]))
        elif torn or aborted_nccl or not uneven:
            notes.append("Load a checkpoint before you train on.")
        else:
            notes.append(
                f"If {name_ranks(behind)} stopped between backward and the step, run "
                f"`%spmd ranks={format_ranks(behind)} optimizer.step()`. "
                "Otherwise load a checkpoint."
            )
    return notes


def gradient_advice(found: Mapping[int, Inspection]) -> list[str]:
    if ranks := [rank for rank, inspection in found.items() if inspection.has_gradients]:
        return [
            f"Gradients on {name_ranks(ranks)} may be half accumulated: "
            "call optimizer.zero_grad() before the next backward."
        ]
    return []


def _copy_from(rank: int) -> str:
    return (
        f"To go on from rank {rank}'s state, run this on all ranks:\n"
        f"    if rank == {rank}:\n"
        "        torch.save([model.state_dict(), optimizer.state_dict()], 'state.pt')\n"
        "    torch.distributed.barrier()\n"
        "    state = torch.load('state.pt', map_location='cpu')\n"
        "    model.load_state_dict(state[0]); optimizer.load_state_dict(state[1])"
    )


def _differing_replicas(found: Mapping[int, Inspection]) -> str:
    checksums: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, inspection in found.items():
        for model, checksum in inspection.replicas:
            checksums[model][rank].append(checksum)
    for by_rank in checksums.values():
        # A rank may also hold an older model of the same shape, kept by a traceback, say.
        if len(set(map(len, by_rank.values()))) == 1:
            versions = _grouped({rank: hash(tuple(sorted(c))) for rank, c in by_rank.items()})
            if len(versions) > 1:
                return " against ".join(f"[{format_ranks(r)}]" for r in sorted(versions.values()))
    return ""


def _grouped(values: Mapping[int, int]) -> dict[int, list[int]]:
    ranks_of = defaultdict(list)
    for rank in sorted(values):
        ranks_of[values[rank]].append(rank)
    return ranks_of
