"""Cells with wait=false, and attaching to them."""

import re

import pytest

from .waits import states, until_ended, until_states

LOOP = """
    %%spmd wait=false
    def train():
        global steps
        steps, stop = 0, torch.zeros(1)
        while not stop:
            steps += 1
            dist.all_reduce(stop)
    train()
    print("trained")
"""


def test_the_notebook_and_idle_ranks_work_meanwhile(four, gate):
    started = four.run(f"%%spmd ranks=0-1 wait=false\nprint('begun')\n{gate.wait}\nprint('ended')")
    assert started.text.startswith(f"Cell {started.number} is running on ranks 0-1.")
    assert states(four) == ["running", "running", "done", "done"]
    refusal = four.refuse("%spmd 1")
    assert f"`%spmd_output cell={started.number}` follows it, and %spmd_interrupt" in refusal
    assert "ended" not in four.run("%spmd_output wait=false").text
    assert four.run("%spmd ranks=2-3 rank // 2").text == "[2-3] 1"

    other = four.start("%spmd ranks=2 print('in'); time.sleep(999)").until(lambda cell: cell.live)
    four.interrupt()
    other.finish()
    follow = f"%spmd_output cell={started.number}"
    cell = four.start(follow).until(lambda cell: cell.live == "[0-1] begun")
    four.interrupt()
    assert "The cell runs on" in cell.finish().error

    cell = four.start(f"{follow} ranks=1").until(lambda cell: cell.live == "[1] begun")
    gate.open()
    assert cell.finish().text == "[1] begun\n[1] ended"


@pytest.mark.parametrize("line", ["wait=False", "--wait no", "ranks=0 wait=0", "WAIT=off ranks=0"])
def test_ways_to_write_the_option(four, line):
    assert "is running on" in four.run(f"%spmd {line} x = 1").text
    until_ended(four)


@pytest.mark.parametrize("leave", ["c", "q", "interrupt"])
def test_a_rank_that_was_attached_to_runs_on_unharmed(four, leave):
    four.run(LOOP)
    cell = four.start("%debug_rank 3")
    assert cell.at_prompt() == "(rank 3) ipdb> "
    four.interrupt() if leave == "interrupt" else cell.type(leave)
    assert "Left the debugger" in cell.finish().text
    assert cell.error_name is None

    cell = four.start("%debug_rank 1")
    cell.type("b 5, steps % 50 == 0")
    cell.type("c")
    assert cell.type("p steps % 50") == "0"
    cell.type("stop += 1")
    cell.type("q")
    assert four.run("jupyter_spmd.current().follow();").text == "[0-3] trained"
    assert len(set(four.by_rank("steps"))) == 1
    assert all(four.by_rank("world == id(dist.group.WORLD)"))


@pytest.mark.parametrize("command", ["print('begun'); time.sleep(999)", "b 1\nc"])
def test_an_interrupt_while_the_debugger_is_waiting_leaves_the_cell_running(four, gate, command):
    four.run(f"%%spmd wait=false\nbreakpoint() if rank == 0 else 0\nprint('begun')\n{gate.wait}")
    until_states(four, "paused", "running", "running", "running")
    cell = four.start("%debug_rank")
    for line in command.split("\n"):
        cell.send(line)
    cell.until(lambda cell: "\nbegun" in cell.printed or "[0] begun" in cell.printed)
    four.interrupt()
    if "sleep" in command:  # the first one ends only that command
        cell.at_prompt()
        four.interrupt()
    assert "Left the debugger" in cell.finish().text
    gate.open()
    four.run("jupyter_spmd.current().follow();")


def test_a_rank_in_a_collective_shows_whom_it_waits_for(four, gate):
    started = four.run(f"%%spmd wait=false\nif rank == 2:\n    {gate.wait}\ntotal()")
    refusal = four.refuse("%debug_rank 0")
    assert re.search(r"(?s)Rank 0 cannot prompt .* in all_reduce .*waiting for rank 2$", refusal)
    assert f"cell {started.number}, line 3: total()" in refusal
    assert four.run("%debug_rank", typed=["c"]).prompts[0]["prompt"] == "(rank 2) ipdb> "
    gate.open()
    assert four.run("jupyter_spmd.current().follow();").text == "[0-3] 10.0"


def test_a_breakpoint_waits_and_announces_itself(four):
    four.run("%spmd wait=false rank == 2 and breakpoint(); print(total())")
    until_states(four, "waiting", "waiting", "paused", "waiting")
    assert "`%debug_rank 2` opens pdb" in four.run("%spmd_status").text
    assert "`%debug_rank 2` opens pdb" in four.refuse("%spmd 1")
    assert four.run("%spmd_output", typed=["c"]).text.endswith("[0-3] 10.0")


def test_a_failure_is_reported_by_the_next_cell_which_runs_nothing(four):
    started = four.run("%%spmd wait=false\nran = False\nassert rank != 1, 'cause'\ntotal()")
    until_ended(four)
    error = four.fail("%spmd ran = True").error
    assert error.startswith("[1] AssertionError")
    assert f"Nothing was run, because cell {started.number} went wrong in the background" in error
    assert error.endswith("AssertionError: cause. Inspect it with %debug_rank 1")
    assert "\nFalse" in four.run("%debug_rank", typed=["p ran", "q"]).text
    assert four.by_rank("ran, total()") == [(False, 10)] * 4


def test_a_failure_that_was_followed_is_not_reported_again(four):
    four.run("%spmd wait=false 1 / 0")
    assert four.fail("jupyter_spmd.current().follow()").error_name == "CellError"
    four.run("%spmd 1")


def test_spmd_interrupt(four):
    started = four.run(LOOP)
    assert four.run("%spmd_interrupt").text.endswith(f"Cell {started.number} was interrupted.")
    assert four.by_rank("total()") == [10] * 4
    assert four.run("%spmd_interrupt").text == "No cell is running on the ranks."
