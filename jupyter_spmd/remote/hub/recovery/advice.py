"""What a failure has left wrong in the models, which healing does not mend. Pure functions."""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ....protocol.ranks import Ranks, format_ranks, name_ranks, ranks_by_value
from ...messages.recovery import Inspection, Replica
from .diagnosis import CountersByRank

Copies = dict[int, Replica]  # one DDP model, by rank

_CHECKPOINT = "Load a checkpoint, or run %spmd_resume, before you train on."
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
    all_counters: CountersByRank, found: Mapping[int, Inspection], affected: Ranks, blind: Ranks
) -> list[str]:
    """`all_counters` covers the ranks that ran the cell.

    The `affected` ones had a collective aborted, and the `blind` ones then stepped on its garbage.
    """
    steps = {rank: counters.steps_ended for rank, counters in all_counters.items()}
    torn = {
        rank
        for rank, counters in all_counters.items()
        if counters.steps_begun > counters.steps_ended
    }
    epochs = _epochs({rank: found[rank].epochs for rank in steps.keys() & found.keys()})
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
        return notes + [
            _copy(copies, steps, epochs, torn, affected) for copies in parted[:_RECIPES_SHOWN]
        ]
    if torn or (parted and not _lagging(steps)):
        return [*notes, _CHECKPOINT]
    return notes + list(_catch_up(_lagging(steps), _lagging(epochs), found))


def _epochs(by_rank: Mapping[int, tuple[int, ...]]) -> dict[int, int]:
    """Of the schedulers that differ. Those of earlier runs are the same on all ranks."""
    if len(set(map(len, by_rank.values()))) != 1:  # they are not the same schedulers
        return {}
    common = functools.reduce(operator.and_, map(Counter, by_rank.values()))
    return {rank: sum((Counter(own) - common).elements()) for rank, own in by_rank.items()}


def buffers_to_sync(found: Mapping[int, Inspection]) -> tuple[str, ...]:
    """The DDP models that broadcast their buffers, if each rank of their group has all of them."""
    return tuple(
        identity
        for identity, by_rank in sorted(_by_identity(found).items())
        if len(set(map(len, by_rank.values()))) == 1
        and all(r.shares_buffers_with == len(by_rank) for rs in by_rank.values() for r in rs)
    )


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
    copies: Copies,
    steps: Mapping[int, int],
    epochs: Mapping[int, int],
    torn: set[int],
    affected: Ranks,
) -> str:
    if not (whole := {rank for rank in copies.keys() - torn if copies[rank].is_finite}):
        return _CHECKPOINT
    # The rank that is behind, so that the step which it missed can be taken again on all.
    source = min(
        whole - affected or whole, key=lambda rank: (steps.get(rank, 0), -epochs.get(rank, 0), rank)
    )
    names = copies[source].names
    if not names or any(replica.names != names for replica in copies.values()):
        return (
            f"To go on with that model, copy its state, its optimizer's and its scheduler's from "
            f"rank {source} to {name_ranks(copies.keys() - {source})}."
        )
    line = f"%spmd ranks={format_ranks(copies)} spmd_broadcast({', '.join(names)}, src={source})"
    return f"To go on from rank {source}'s state, run:\n    {line}"


def _by_identity(found: Mapping[int, Inspection]) -> dict[str, dict[int, list[Replica]]]:
    alike: dict[str, dict[int, list[Replica]]] = defaultdict(lambda: defaultdict(list))
    for rank, inspection in found.items():
        for replica in sorted(inspection.replicas, key=lambda each: (each.names, each.checksum)):
            alike[replica.identity][rank].append(replica)
    return alike


def _models(found: Mapping[int, Inspection]) -> Iterator[Copies]:
    for by_rank in _by_identity(found).values():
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
