"""`jupyter spmd debug`, and debuggers that go away."""

import pytest

from ....harness.terminal import Terminal
from ....harness.waiting import eventually
from .waits import until_states

UP = "\x1b[A"


@pytest.fixture
def terminal():
    opened = []

    def open_one(notebook, *arguments):
        opened.append(Terminal(notebook.home, "debug", *arguments))
        return opened[-1]

    yield open_one
    for each in opened:
        each.close()


@pytest.fixture
def running(four, gate):
    cell = four.start(f"%%spmd\nmine = rank * 10\nprint('in')\n{gate.wait}\ntotal()")
    return cell.until(lambda cell: cell.live == "[0-3] in")


def test_beside_a_running_cell_and_with_history(four, running, gate, terminal):
    first = terminal(four, "2")
    assert f"[2] stopped at cell {running.number}, line 3" in first.read()
    assert first.type("p mine") == "20"
    assert first.type(UP) == "20"
    first.process.sendintr()
    assert "KeyboardInterrupt" in first.read()
    running.until(
        lambda cell: cell.snapshots[-1]["notes"] == ["Another debugger has stopped rank 2."]
    )

    refused = terminal(four, "2")
    assert "Rank 2 is already at a prompt in a terminal" in refused.read()
    assert refused.exit_status() == 1
    assert "Left the debugger" in first.type("c")
    assert first.exit_status() == 0

    second = terminal(four, "3")
    second.read()
    assert second.type(UP * 2) == "30"
    second.process.sendeof()
    assert "Left the debugger" in second.read()
    gate.open()
    assert running.finish().text == "[0-3] in\n[0-3] 10.0"
    assert not running.prompts


def test_ctrl_c_ends_a_slow_command_and_not_the_debugger(four, running, gate, terminal):
    session = terminal(four, "--rank", "1")
    session.read()
    session.process.sendline("print('asleep'.upper()); time.sleep(999)")
    session.process.expect("ASLEEP")
    session.process.sendintr()
    assert "KeyboardInterrupt" in session.read()
    assert session.type("p mine") == "10"
    four.interrupt()
    running.finish()
    assert f"Cell {running.number} was interrupted" in session.type("p mine")


def test_a_closed_terminal_strands_no_rank(four, running, gate, terminal):
    closed = terminal(four, "1")
    closed.read()
    closed.close()  # the debugger may read the end of its input before the hang-up ends it
    gate.open()
    assert "[0-3] 10.0" in running.finish().text


def test_a_killed_debugger_strands_no_rank(four, running, gate, terminal):
    killed = terminal(four, "1")
    killed.read()
    killed.process.kill(9)
    gate.open()
    assert "[0-3] 10.0\nThe debugger on rank 1 went away" in running.finish().text


def test_a_rank_at_the_notebooks_prompt_is_refused(four, terminal):
    cell = four.start("%spmd ranks=0 breakpoint()")
    cell.at_prompt()
    assert "Rank 0 is already at a prompt in the notebook" in terminal(four).read()
    cell.type("c")


def test_post_mortem_and_nothing_to_debug(four, terminal, tmp_path):
    assert "nothing to debug" in terminal(four).read()
    assert "There is no rank 9" in terminal(four, "9").read()
    assert "No allocation has the job id" in terminal(four, "--job", "x").read()
    assert "No allocation is held" in terminal(four, "--state-dir", str(tmp_path)).read()
    four.fail("%spmd 1 / (rank - 1)")
    session = terminal(four)
    session.read()
    assert session.prompt == "(rank 1) ipdb> "
    assert "a debugger is still running on rank 1" in four.refuse("%spmd 1")
    session.type("q")
    four.run("%spmd 1")


@pytest.mark.usefixtures("no_torch")
def test_a_killed_kernel_strands_no_rank(open_notebook):
    first = open_notebook()
    first.run("%allocate procs=2")
    first.start("%%spmd\nfor i in range(3): breakpoint()").at_prompt()
    first.kill()
    second = open_notebook()
    second.run("%allocate procs=2")
    until_states(second, "done", "done")
    assert "went away, so the cell ran on" in second.run("%spmd_output").text
    assert second.by_rank("i") == [2, 2]


@pytest.mark.slow
@pytest.mark.usefixtures("no_torch")
def test_a_breakpoint_that_nobody_opens_counts_as_idle(open_notebook, tmp_path):
    notebook = open_notebook()
    notebook.run("%allocate linger=1s\n%spmd wait=false breakpoint()")
    until_states(notebook, "paused")
    notebook.kill()
    eventually(lambda: not list(tmp_path.rglob("secrets.json")))


def test_over_ssh(cluster, notebook, terminal):
    notebook.run(f"%allocate nodes=2 {cluster.options} {cluster.without_torch}")
    notebook.run("%spmd wait=false import socket; breakpoint(); print('on')")
    until_states(notebook, "paused", "paused")
    session = terminal(notebook, "1", "--host", "testbed", "--ssh-config", str(cluster.ssh_config))
    session.read()
    assert len(session.type("all p socket.gethostname()").splitlines()) == 2
    session.type("c")
    assert notebook.run("jupyter_spmd.current().follow();").text == "[0-1] on"
