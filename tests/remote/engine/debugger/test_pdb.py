"""One rank's debugger, on each Python, since pdb differs between them."""

import pytest

FUNCTIONS = """
    %%spmd
    import asyncio, pdb, sys, threading, time
    def inner(x):
        y = x + 1
        breakpoint()
        y *= 2
        return y
    def outer():
        label = "old"
        value = inner(1)
        return label, value
"""


@pytest.fixture
def one(each_python):
    each_python.run(FUNCTIONS)
    yield each_python
    each_python.give_back()
    each_python.run("%spmd_interrupt")
    assert each_python.by_rank("sys.gettrace(), hasattr(sys, 'ps1')") == [(None, False)]


def arrow(text):
    """The line that pdb points at."""
    return next(line for line in text.splitlines() if "->" in line).split(maxsplit=2)[2]


def test_a_breakpoint_shows_the_cells_source_and_nothing_of_ours(one):
    cell = one.start("%spmd outer()")
    assert cell.at_prompt() == "(rank 0) ipdb> "
    assert "def inner(x):" in cell.type("ll")
    assert "[0] stopped at cell" in cell.printed
    assert [
        line.partition(")")[2] for line in cell.type("w").splitlines() if "<ipython" in line
    ] == [
        "<module>()",
        "outer()",
        "inner()",
    ]
    cell.type("c")
    assert cell.text.endswith("[0] ('old', 4)")
    assert "jupyter_spmd" not in cell.text


def test_assignments_last_in_every_frame(one):
    cell = one.start("%spmd outer()")
    for line in ("y = 10", "y += 1", "up", "label = 'new'", "w", "down", "w"):
        cell.type(line)
    assert cell.type("p y") == "11"
    cell.type("n")
    cell.type("y += 1")
    cell.type("c")
    assert cell.text.endswith("[0] ('new', 24)")


def test_stepping_goes_through_a_cell_as_through_a_script(one):
    cell = one.start(
        "%%spmd\ndef f():\n    return 1\npdb.set_trace()\na = f()\nb = 2\nc = 3\nd = 4"
    )
    assert arrow(cell.type("n")) == "a = f()"
    assert "--Call--" in cell.type("s")
    assert "--Return--" in cell.type("r")
    assert arrow(cell.type("n")) == "b = 2"
    assert arrow(cell.type("until 7")) == "d = 4"
    assert cell.type("n") == "The cell has ended on rank 0."
    assert cell.finish().error_name is None


def test_stepping_over_an_await(one):
    cell = one.start("%%spmd\nbreakpoint()\nawait asyncio.sleep(0.01)\nlast = 1")
    assert arrow(cell.type("n")) == "await asyncio.sleep(0.01)"
    assert arrow(cell.type("n")) == "last = 1"
    cell.type("c")


def test_a_conditional_breakpoint_lasts_for_its_cell(one):
    one.run("%%spmd\ndef count():\n    for i in range(9):\n        seen = i")
    cell = one.start("%spmd breakpoint(); count()")
    cell.type("tbreak count")
    cell.type("c")
    cell.type("b 3, i == 5")
    cell.type("c")
    assert cell.type("p i") == "5"
    cell.type("c")
    assert len(one.run("%spmd breakpoint(); count()", typed=["c"]).prompts) == 1


@pytest.mark.parametrize("leave", ["exit", "exit()", "quit()", "\x04"])
def test_interact(one, leave):
    cell = one.start("%spmd outer();")
    cell.type("interact")
    assert cell.at_prompt() == "(rank 0) >>> "
    assert cell.type("[y * n for n in (1, 2)]") == "[2, 4]"
    assert "ZeroDivisionError" in cell.type("1 / 0")
    cell.type(leave)
    assert cell.at_prompt() == "(rank 0) ipdb> "
    cell.type("c")
    assert cell.finish().error_name is None


def test_slips_at_the_prompt_do_not_end_the_cell(one):
    cell = one.start("%spmd outer()")
    for slip in ("l nowhere", "p 1 +", "run", "sys.exit(1)", "b nowhere", "rank 7", "all"):
        assert cell.type(slip).startswith("***"), slip
    assert cell.type("inner(5)") == "12"
    assert cell.type("all([rank + 1])") == "True"
    cell.type("debug max(1, 2)")
    cell.type("c")
    cell.type("c")
    assert cell.text.endswith("[0] ('old', 4)")


@pytest.mark.parametrize("leave", ["q", "exit()", "\x04"])
def test_quitting_runs_on_past_later_breakpoints(one, leave):
    cell = one.run("%spmd [inner(n) for n in range(3)]", typed=[leave])
    assert cell.text.endswith("[0] [2, 4, 6]")
    assert len(cell.prompts) == 1


def test_in_a_module_and_in_a_script(one):
    (one.home / "helper.py").write_text("def help_out(z):\n    breakpoint()\n    return z\n")
    (one.home / "script.py").write_text("import helper\nprint(helper.help_out(7))\nend = 1\n")
    cell = one.start("%spmd %run script.py")
    assert cell.type("p z") == "7"
    assert "helper.py, line 2, in help_out" in cell.printed
    assert arrow(cell.type("up")) == "print(helper.help_out(7))"
    assert arrow(cell.type("n")) == "end = 1"
    cell.type("c")
    assert cell.text.endswith("[0] 7")


def test_in_a_thread_as_in_cudas_backward(one):
    code = "%spmd thread = threading.Thread(target=inner, args=[4]); thread.start(); thread.join()"
    cell = one.start(code)
    assert cell.type("p y") == "5"
    assert arrow(cell.type("n")) == "y *= 2"
    one.interrupt()
    assert cell.finish().error_name == "CellInterrupted"
    one.run("%spmd thread.join()")


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(0.5)",
        "print('x' * 5000)",
        "await asyncio.sleep(0.5)",
        "__import__('json').dumps(list(range(999)), indent=1)",
    ],
)
def test_attaching_to_a_running_cell(one, wait):
    kind, call = ("async def", "await spin()") if "await" in wait else ("def", "spin()")
    one.run(f"%%spmd\n{kind} spin():\n    go = True\n    while go: {wait}\n    return 'ended'")
    one.run(f"%spmd wait=false result = {call}")
    cell = one.start("%debug_rank 0")
    while not arrow(cell.type("l .")).startswith("while go"):  # it has only just begun
        cell.type("s")
    cell.type("go = False")
    cell.type("c")
    cell.finish()
    one.run("jupyter_spmd.current().follow(quiet=True);")
    assert one.by_rank("result") == ["ended"]


def test_an_interrupt_ends_a_long_command_and_the_cell(one):
    cell = one.start("%spmd outer()")
    cell.send("print('begun'); time.sleep(999)")
    cell.until(lambda cell: "begun" in cell.printed)
    one.interrupt()
    assert cell.finish().error_name == "CellInterrupted"
    assert "bdb" not in cell.error


def test_post_mortem(one):
    one.fail("%%spmd\ndef fail(n):\n    return 1 / n\nfail(0)")
    cell = one.start("%debug_rank")
    assert cell.type("p n") == "0"
    assert arrow(cell.type("up")) == "fail(0)"
    cell.type("n")
    assert cell.finish().error_name is None


def test_post_mortem_inside_a_handler(one):
    cell = one.start("""
        %%spmd
        def divide(by): 1 / by
        try: divide(0)
        except ZeroDivisionError: pdb.post_mortem()
        print("on")
    """)
    assert cell.at_prompt() == "(rank 0) ipdb> "
    assert cell.type("p by") == "0"
    cell.type("q")
    assert cell.text.endswith("on")


def test_pdb_on_in_a_rank(one):
    try:
        cell = one.start("%%spmd\n%pdb on\n(lambda by: 1 / by)(0)")
        assert cell.type("p by") == "0"
        cell.type("c")
        assert "ZeroDivisionError" in cell.error
    finally:
        one.give_back()
        one.run("%spmd %pdb off")


def test_a_script_under_run_dash_d(one):
    (one.home / "stepped.py").write_text("first = 1\nsecond = 2\nprint('end')\n")
    for _ in range(2):
        cell = one.start("%spmd %run -d stepped.py")
        assert cell.at_prompt() == "(rank 0) ipdb> "
        cell.type("n")
        assert cell.type("p first") == "1"
        cell.type("c")
        assert cell.finish().text.endswith("end")


def test_what_a_step_prints_shows_at_the_prompt(bare):
    cell = bare.start("%%spmd ranks=1\nbreakpoint()\nx = 6 * 7\nprint('answer', x)\nx = 0\nx = 1")
    shown = [cell.type("n") for _ in range(3)]
    assert sum("answer 42" in text for text in shown) == 1
    cell.send("c")
    assert "[1] answer 42" in cell.finish().text
