"""What a failure has left wrong in the models, which healing does not mend. Pure functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ....protocol.ranks import Ranks, format_ranks, name_ranks, ranks_by_value
from ...messages.recovery import Inspection, Replica
from .diagnosis import CountersByRank

Copies = dict[int, Replica]  # one DDP model, by rank

_CHECKPOINT = "Load a checkpoint before you train on."
_RECIPES_SHOWN = 4


def about_queued_work(affected: Ranks, blind: Ranks) -> list[str]:
    """A GPU goes on with its queue after an abort, on whatever the collective left behind."""
    if not affected:
        return []
    return [
        f"On {name_ranks(affected)}, results that the GPU computed after the unfinished collective "
        "cannot be trusted, nor can what it changed in place"
        + ("." if blind else ". No optimizer step was part of that.")
    ]


def advise(
    all_counters: CountersByRank, found: Mapping[int, Inspection], blind: Ranks
) -> list[str]:
    """`all_counters` covers the ranks that ran the cell. The `blind` ones stepped on garbage."""
    steps = {rank: counters.steps_ended for rank, counters in all_counters.items()}
    torn = {
        rank
        for rank, counters in all_counters.items()
        if counters.steps_begun > counters.steps_ended
    }
    epochs = {rank: sum(found[rank].epochs) for rank in steps.keys() & found.keys()}
    if len({len(found[rank].epochs) for rank in epochs}) > 1:  # they are not the same schedulers
        epochs = {}
    parted = [copies for copies in _models(found) if len(_versions(copies)) > 1]
    notes = []
    if _lagging(steps):
        notes.append(f"The ranks' optimizers are out of step. Steps in this cell: {_tell(steps)}.")
    if _lagging(epochs):
        notes.append(f"The learning-rate schedulers are out of step: {_tell(epochs)}.")
    if torn:
        notes.append(f"On {name_ranks(torn)}, an optimizer step was stopped halfway.")
    if blind:
        notes.append(
            f"On {name_ranks(blind)}, an optimizer step ran without a collective's result."
        )
    torn |= blind
    for copies in parted[:_RECIPES_SHOWN]:
        versions = " against ".join(f"[{format_ranks(r)}]" for r in _versions(copies))
        notes.append(f"The replicas of a DDP model now differ: {versions}.")
    if not notes:
        return []
    if parted and not any(inspection.sharded for inspection in found.values()):
        return notes + [_copy(copies, steps, epochs, torn) for copies in parted[:_RECIPES_SHOWN]]
    if torn or (parted and not _lagging(steps)):
        return [*notes, _CHECKPOINT]
    return notes + list(_catch_up(_lagging(steps), _lagging(epochs), found))


def gradient_advice(found: Mapping[int, Inspection]) -> list[str]:
    if ranks := [rank for rank, inspection in found.items() if inspection.has_gradients]:
        return [
            f"Gradients on {name_ranks(ranks)} may be half accumulated: "
            "call optimizer.zero_grad(), and start again from forward."
        ]
    return []


def _catch_up(
    unstepped: list[int], unscheduled: list[int], found: Mapping[int, Inspection]
) -> Iterator[str]:
    if unstepped and unstepped[0] in found:
        yield (
            f"If {name_ranks(unstepped)} stopped between backward and the step, "
            f"{_step('optimizer', found[unstepped[0]].optimizer, unstepped)} before any "
            "zero_grad(). Otherwise load a checkpoint."
        )
    if unscheduled:
        scheduler = found[unscheduled[0]].scheduler
        yield f"To bring the schedulers level, {_step('scheduler', scheduler, unscheduled)}."


def _step(kind: str, name: str, ranks: list[int]) -> str:
    if name:
        return f"run `%spmd ranks={format_ranks(ranks)} {name}.step()`"
    return f"step the {kind} on {name_ranks(ranks)}"


def _copy(
    copies: Copies, steps: Mapping[int, int], epochs: Mapping[int, int], torn: set[int]
) -> str:
    if not (whole := copies.keys() - torn):
        return _CHECKPOINT
    # The rank that is behind, so that the step which it missed can be taken again on all.
    source = min(whole, key=lambda rank: (steps.get(rank, 0), -epochs.get(rank, 0), rank))
    names = copies[source].names
    if not names or any(replica.names != names for replica in copies.values()):
        return (
            f"To go on with that model, copy its state, its optimizer's and its scheduler's from "
            f"rank {source} to {name_ranks(copies.keys() - {source})}."
        )
    parts, file = f"[{', '.join(names)}]", f"'spmd-state-of-rank-{source}.tmp'"
    barrier = f"torch.distributed.barrier({names[0]}.process_group)"
    lines = (
        f"To go on from rank {source}'s state, run this cell:",
        f"%%spmd ranks={format_ranks(copies)}",
        "import os, torch",
        f"if rank == {source}: torch.save([part.state_dict() for part in {parts}], {file})",
        barrier,
        f"_states = torch.load({file}, 'cpu', weights_only=False)",
        f"for _part in {parts}: _part.load_state_dict(_states.pop(0))",
        barrier,
        f"if rank == {source}: os.remove({file})",
    )
    return "\n    ".join(lines)


def _models(found: Mapping[int, Inspection]) -> Iterator[Copies]:
    alike: dict[str, dict[int, list[Replica]]] = defaultdict(lambda: defaultdict(list))
    for rank, inspection in found.items():
        for replica in sorted(inspection.replicas, key=lambda each: (each.names, each.checksum)):
            alike[replica.identity][rank].append(replica)
    for by_rank in alike.values():
        # A rank may also hold an older model of the same shape, kept by a traceback, say.
        if len(set(map(len, by_rank.values()))) > 1:
            by_rank = {rank: [r for r in held if r.names] for rank, held in by_rank.items()}
        if len(set(map(len, by_rank.values()))) == 1:
            for copies in zip(*by_rank.values(), strict=True):
                yield dict(zip(by_rank, copies, strict=True))


def _versions(copies: Copies) -> list[list[int]]:
    return sorted(
        ranks_by_value({rank: replica.checksum for rank, replica in copies.items()}).values()
    )


def _lagging(counts: Mapping[int, int]) -> list[int]:
    return ranks_by_value(counts)[min(counts.values())] if len(set(counts.values())) > 1 else []


def _tell(counts: Mapping[int, int]) -> str:
    return ", ".join(f"[{format_ranks(r)}] {n}" for n, r in sorted(ranks_by_value(counts).items()))
