"""How a cell or a push changes the record of the set-up. Pure functions."""

from __future__ import annotations

from dataclasses import replace

from ...protocol.snapshots import Push, Setup, SetupCell
from .cell_names import CellNames


def with_cell(setup: Setup, cell: SetupCell) -> Setup:
    """It takes the place of its earlier text, or else comes last."""
    cells = list(setup.cells)
    likeness = [_likeness(earlier, cell) for earlier in cells]
    at = likeness.index(max(likeness)) if any(likeness) else len(cells)
    cells[at : at + 1] = [cell]
    return replace(setup, cells=tuple(cells))


def without_cell(setup: Setup, cell_id: str) -> Setup:
    return replace(setup, cells=tuple(cell for cell in setup.cells if cell.id != cell_id))


def _likeness(earlier: SetupCell, cell: SetupCell) -> float:
    if cell.id and cell.id == earlier.id:
        return 3
    if (cell.id and earlier.id and cell.kernel == earlier.kernel) or cell.ranks != earlier.ranks:
        return 0
    if cell.code.strip() == earlier.code.strip():
        return 2
    old, new = CellNames(earlier.code), CellNames(cell.code)
    if (new.needed - old.needed) & old.bound:  # it builds on that one, as `model = DDP(model)` does
        return 0
    before, now = old.bound or old.imported, new.bound or new.imported
    share = len(before & now) / max(1, len(before | now))
    return share if share >= 0.5 else 0


def with_push(setup: Setup, push: Push) -> Setup:
    """An earlier one goes if nothing is left of what it set."""

    def is_covered(earlier: Push) -> bool:
        has_ranks = push.ranks is None or (
            earlier.ranks is not None and earlier.ranks <= push.ranks
        )
        return has_ranks and set(earlier.names) <= set(push.names)

    return replace(setup, pushes=(*(each for each in setup.pushes if not is_covered(each)), push))


def updated(stored: Setup, current: Setup) -> Setup:
    """A snapshot's, with what has been run on these ranks since, or instead."""
    for push in current.pushes:
        stored = with_push(stored, push)
    for cell in current.cells:
        stored = with_cell(stored, cell)
    return stored


def in_order(setup: Setup) -> list[SetupCell | Push]:
    """Each cell comes after the pushes that were in force when it ran."""
    steps: list[SetupCell | Push] = []
    in_force: tuple[Push, ...] = ()
    for cell in (*setup.cells, None):
        wanted = cell.pushes if cell else setup.pushes
        steps += (push for push in wanted if push not in in_force)
        steps += [cell] if cell else []
        in_force = wanted
    return steps
