"""The ranks' short cut past IPython's transformations gives what those would."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jupyter_spmd.remote.engine.shell.plain_cells import PlainCells

PIECES = [
    *["x", "pwd", "ls", "exit", "pass", "time", "In", "[1]:", "...:", ">>>", "..."],
    *["=", "%", "%%", "!", "?", ",", ";", "/", "(", ")", "#", "\\"],
    *["'", "'''", "1", "!=", ".y", "é"],
    *[" ", " ", "  ", "\t", "\n", "\n", "\n", "\r\n", "\f", "\xa0", "\nIn [2]: ", "x = "],
]


@pytest.fixture(scope="module")
def shell():
    class Unshared(InteractiveShell):
        def init_sys_modules(self):
            pass

        def init_prompts(self):
            pass

    return Unshared(config=Config(HistoryManager={"enabled": False}))


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.sampled_from(["x", "pwd", "exit", "#", "In"]), st.lists(st.sampled_from(PIECES), max_size=8)
)
def test_a_plain_cell_is_left_as_ipython_would_leave_it(shell, first, pieces):
    cell = first + "".join(pieces)
    if (plain := PlainCells(shell).transform(cell)) is not None:
        assert plain == shell.transform_cell(cell)


def test_usual_code_takes_the_short_cut_until_a_transformer_is_added(shell):
    cells, code = PlainCells(shell), "for i in range(9):\n    if i % 2 != 0:\n\n        f(i)\n"
    assert cells.transform(code) == code
    shell.input_transformers_post.append(list)
    assert cells.transform(code) is None
    shell.input_transformers_post.pop()
