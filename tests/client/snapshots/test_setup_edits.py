"""Which earlier cell a set-up cell replaces, and in what order all is run again."""

import pytest

from jupyter_spmd.client.snapshots.cell_names import CellNames
from jupyter_spmd.client.snapshots.setup_edits import in_order, updated, with_cell, with_push
from jupyter_spmd.protocol.snapshots import Push, Setup, SetupCell


def codes(*cells):
    setup = Setup()
    for cell in cells:
        setup = with_cell(setup, cell if isinstance(cell, SetupCell) else SetupCell(cell))
    return [cell.code for cell in setup.cells]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("model = A(); opt = O(model)", "import b\nmodel = b.B(); opt = O(model); sched = S(opt)"),
        ("import a, b", "import a, b, c"),
        ("dist.init_process_group()", "dist.init_process_group()\n"),
        ("model = DDP(model)", "model = DDP(model, static_graph=True)"),
        ("%time x = 1\ndef build(n): return n", "def build(n): return [n for n in n]"),
    ],
)
def test_a_cell_is_known_by_the_names_that_it_binds(first, second):
    assert codes(first, "other = 1", second) == [second, "other = 1"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("model = Net()", "model = DDP(model)"),
        ("import torch\nmodel = Net()", "import torch\ndata = load()"),
        ("for i in x: a = b = i", "for i in y: c = d = i"),
        ("seed(0)", "seed(1)"),
        ("n = 1", "n += 1"),
    ],
)
def test_other_cells_are_added(first, second):
    assert codes(first, second) == [first, second]


def test_an_id_decides_unless_the_notebook_was_opened_again():
    first = SetupCell("lr = 1", id="a", kernel=1)
    assert codes(first, SetupCell("size = 2", id="a", kernel=1)) == ["size = 2"]
    assert codes(first, SetupCell("lr = 2", id="b", kernel=1)) == ["lr = 1", "lr = 2"]
    assert codes(first, SetupCell("lr = 2", id="b", kernel=2)) == ["lr = 2"]


def test_each_cell_gets_the_pushes_that_it_had():
    old, new, data = (Push((name,), None, 1, mark) for name, mark in ("c1", "c2", "d3"))
    early, late = SetupCell("a = c", pushes=(old,)), SetupCell("b = c", pushes=(new,))
    setup = with_push(with_push(Setup((early, late), (old,)), new), data)
    assert in_order(setup) == [old, early, new, late, data]
    again = SetupCell("a = 2 * c", pushes=setup.pushes)
    assert in_order(updated(setup, Setup((again,)))) == [new, data, again, late, data]


def test_what_a_set_up_needs_from_outside():
    names = CellNames("import a\nx = a.f(y)\ndef g(): return z", "x = x + 1\nw: int = w")
    assert (names.bound, names.needed) == ({"x", "g", "w"}, {"y", "w"})
    assert "z" in names.read
