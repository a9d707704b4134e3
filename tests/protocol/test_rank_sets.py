import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_spmd import SpmdError
from jupyter_spmd.protocol.ranks import format_ranks, select_ranks


@given(st.frozensets(st.integers(0, 63), min_size=1))
def test_a_label_selects_the_ranks_that_it_names(ranks):
    assert select_ranks(f"[{format_ranks(ranks)}]", 64, 8) == ranks


@pytest.mark.parametrize(
    ("selection", "label"),
    [
        (3, "3"),
        ("0-3,6", "0-3,6"),
        (" 6 , 0 - 2, ", "0-2,6"),
        ("ALL", "0-7"),
        ("Leaders", "0,4"),
        (range(2, 5), "2-4"),
        (numpy.array([1, 7]), "1,7"),
    ],
)
def test_spellings(selection, label):
    assert format_ranks(select_ranks(selection, 8, 4)) == label


@pytest.mark.parametrize("selection", ["", "8", "0-999999999", "-1", "1..3", "0 1", [], 1.5, -1])
def test_refusals(selection):
    with pytest.raises(SpmdError):
        select_ranks(selection, 8, 4)
