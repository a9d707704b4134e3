"""Pulling variables from the ranks."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil

from ...output.transcript import Transcript
from ...output.wording import size
from ...protocol.errors import SpmdError
from ...protocol.events import RankState
from ...protocol.ranks import Ranks, name_ranks
from ...protocol.transfers import MAX_TRANSFER_BYTES, Pack, Sharded
from ...transfer import serialization
from ...transfer.unpickling import Arrival
from ..cells.pausing import when_free
from .direct import DirectConnector
from .download import sources
from .steps import Steps, check_names, transfer

Survey = dict[int, tuple[Sharded, ...]]


def pull(connector: DirectConnector, names: list[str], ranks: Ranks) -> dict[str, list[Any]]:
    """Each name's values, in the order of the ranks."""
    check_names(names, "Assign it to one on the ranks, and pull that.")
    with transfer(connector, "pull", names) as steps:
        by_rank = when_free(steps.connection, ranks, lambda: _Pull(steps).values(ranks))
    return {name: [by_rank[rank][name] for rank in sorted(ranks)] for name in names}


class _Pull:
    """The steps of one pull. The user's thread calls it."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._progress = steps, steps.progress
        self._pack = Pack(steps.names, steps.same_python, steps.connector.identity)

    def values(self, ranks: Ranks) -> dict[int, dict[str, Any]]:
        steps = self._steps
        packed = steps.run(ranks, self._pack)
        done = packed.ranks_in(RankState.DONE)
        steps.check(packed, f"To pull from one rank, add rank={min(done)}." if done else "")
        values = self._receive(packed)
        if survey := {rank: listed for rank, listed in _survey(packed).items() if listed}:
            values |= self._receive(self._gather(survey))
        return values

    def _gather(self, wanted: Survey) -> Transcript:
        """No collective starts until every holder is known to have the same tensors."""
        steps, keepers = self._steps, frozenset(wanted)
        self._check_size(sum(each.nbytes for listed in wanted.values() for each in listed), keepers)
        meshes = {each.mesh for listed in wanted.values() for each in listed}
        holders, survey = frozenset().union(*meshes) | keepers, dict(wanted)
        why = f"{steps.quoted} is sharded over {name_ranks(holders)}, which must all take part."
        if others := holders - keepers:
            try:
                listed = steps.run(others, replace(self._pack, only_lists=True))
            except SpmdError as refusal:
                raise SpmdError(f"{refusal}\n{why}", code=refusal.code) from None
            survey |= _survey(steps.check(listed, why))
        _check_agreement(survey, keepers)
        return steps.check(steps.run(holders, replace(self._pack, keepers=keepers)))

    def _check_size(self, total: int, ranks: Ranks) -> None:
        if total > MAX_TRANSFER_BYTES:
            bound = f"a pull is limited to {size(MAX_TRANSFER_BYTES)}"
        elif total > (free := psutil.virtual_memory().available):
            bound = f"the notebook's machine has {size(free)} free"
        else:
            return
        remedy = "Pull from one rank with rank=N, or save" if len(ranks) > 1 else "Save"
        raise SpmdError(
            f"Nothing was pulled: {self._steps.quoted} on {name_ranks(ranks)} comes to "
            f"{size(total)}, and {bound}. {remedy} it to a file."
        )

    def _receive(self, packed: Transcript) -> dict[int, dict[str, Any]]:
        results = sorted(Pack.read_results(packed.results).items())
        if not (sizes := {rank: result.size for rank, result in results if result.size}):
            return {}
        self._check_size(sum(sizes.values()), frozenset(sizes))
        self._progress.begin(f"Pulling {self._steps.quoted}", sum(sizes.values()))
        with contextlib.closing(sources(self._steps, packed.task, sizes)) as each:
            return self._unpack(each)

    def _unpack(self, each: Iterator[tuple[int, Any]]) -> dict[int, dict[str, Any]]:
        values, arrivals = {}, []
        for rank, source in each:
            stream = io.BufferedReader(source)
            arrivals.append(Arrival({}, {}))
            try:
                values[rank] = serialization.unpack(stream, self._steps.names, arrivals[-1])
            except serialization.NotRebuilt as error:
                raise getattr(source, "failure", None) or SpmdError(
                    f"Nothing was pulled: in the notebook, {error}. "
                    "Install what it needs here, or convert it to plain data on the ranks."
                ) from error.__cause__
        for arrival in arrivals:
            arrival.commit()
        return values


def _survey(packed: Transcript) -> Survey:
    return {rank: result.sharded for rank, result in Pack.read_results(packed.results).items()}


def _check_agreement(survey: Survey, keepers: Ranks) -> None:
    by_mesh: dict[Ranks, dict[int, list[Sharded]]] = {}
    for rank, listed in survey.items():
        for each in listed:
            by_mesh.setdefault(each.mesh, {}).setdefault(rank, []).append(each)
    for mesh, by_rank in by_mesh.items():
        model_rank, model = min(by_rank.items())
        if mesh & keepers and (odd := {r for r in mesh | {*by_rank} if by_rank.get(r) != model}):
            raise SpmdError(
                f"Nothing was pulled: `{model[0].name}` holds other DTensors on {name_ranks(odd)} "
                f"than on rank {model_rank}. Call full_tensor() in a cell, and pull the result."
            )
