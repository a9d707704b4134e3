"""The kernel's interrupt."""

import pytest

from ..harness.waiting import eventually


@pytest.mark.parametrize(
    "waiting",
    [
        "import time; time.sleep(999)",
        "while True: pass",
        "import asyncio; await asyncio.sleep(999)",
        "!sleep 999",
        "while True: print('flood')",
    ],
)
def test_an_interrupt_reaches_every_rank(eight, waiting):
    cell = eight.start(f"%%spmd\nreached = 'start'\nprint('flood')\n{waiting}\nreached = 'end'")
    cell.until(lambda cell: len(cell.ranks_that_printed("flood")) == 8)
    eight.interrupt()
    assert cell.finish().error_name == "CellInterrupted"
    assert cell.error.endswith("The cell was interrupted on ranks 0-7.")
    assert "jupyter_spmd" not in cell.error
    assert eight.by_rank("reached") == ["start"] * 8


def test_an_interrupt_ends_a_prompt(eight):
    cell = eight.start("%%spmd ranks=1\ninput()").until(lambda cell: cell.prompts)
    eight.interrupt()
    assert cell.finish().error.endswith("The cell was interrupted on rank 1.")


def test_code_that_ignores_the_signal_does_not_spoil_the_next_cell(eight):
    eight.run("%spmd import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN);")
    cell = eight.start("%spmd print('in'); time.sleep(999)").until(lambda c: c.live == "[0-7] in")
    eight.interrupt()
    assert cell.finish().error_name == "CellInterrupted"


def test_a_second_interrupt_gives_the_notebook_back(eight, gate):
    cell = eight.start(f"""
        %%spmd ranks=2-3
        import signal
        if rank == 3:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("in")
        {gate.wait}
    """).until(lambda cell: cell.live == "[2-3] in")
    eight.interrupt()
    cell.until(lambda cell: "Interrupt again" in str(cell.snapshots[-1]["notes"]))
    eight.interrupt()
    assert "still running on rank 3" in cell.finish().error

    status = eight.run("%spmd_status").text.split("\n")
    assert "running" in status[5]
    assert f"cell {cell.number}, line 5" in status[5]
    assert f"cell {cell.number} is still running on rank 3" in eight.refuse("%spmd 1")
    assert eight.run("%spmd ranks=0 'free'").text == "[0] 'free'"
    gate.open()
    eventually(lambda: "running" not in eight.run("%spmd_status").text)


@pytest.mark.parametrize(
    ("call", "steps", "said", "length"),
    [
        ("run('late = b\"ran\"', quiet=True)", 1, "had already finished", 3),
        ("pull('late')", 1, "nothing was changed", 0),
        ("push({'late': b'small'})", 1, "nothing was changed", 0),
        ("push({'late': bytes(2**21)})", 1, "nothing was changed", 0),
        ("push({'late': bytes(2**21)})", 2, "nothing was changed", 0),
        ("push({'late': bytes(2**21)})", 3, "already been given `late`", 2**21),
    ],
)
def test_an_interrupt_that_the_ranks_outran_still_counts(eight, call, steps, said, length):
    eight.run("%spmd late = b''")
    stopped = eight.start(f"""
        import itertools, signal, unittest.mock
        def interrupt(*_, ended=itertools.count(1)):
            if next(ended) == {steps}:
                signal.raise_signal(signal.SIGINT)
        with unittest.mock.patch("jupyter_spmd.client.ui.frontend.View.finish", interrupt):
            jupyter_spmd.current().{call}
    """).finish()
    assert said in stopped.error
    assert eight.by_rank("len(late)") == [length] * 8
