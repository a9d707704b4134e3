"""`%spmd_auto`, `%%local` and the "Python (SPMD)" kernel."""

import json
import os
import sys

import pexpect
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from ..harness.kernel import Cell
from ..harness.paths import CHECKOUT
from ..harness.terminal import Terminal
from ..harness.waiting import PATIENCE_S

WHERE = "print(globals().get('world_size', 'notebook'))"


@pytest.fixture
def auto(bare):
    assert "plain cells run on ranks 0-3" in bare.run("%spmd_auto on").text
    yield bare
    bare.give_back()
    bare.run("%spmd_auto off")


def run_exactly(notebook, code):
    """Without the harness's trimming."""
    cell = Cell(notebook.client, code, (), True).finish()
    assert cell.error_name is None, cell.error
    return cell.text


def test_the_switch_has_several_spellings(bare):
    for word, state in [
        ("ON", "on"),
        ("", "on"),
        ("0", "off"),
        ("true # yes", "on"),
        ("no", "off"),
    ]:
        assert bare.run(f"%spmd_auto {word}").text.startswith(f"Auto mode is {state}")
    for bad in ("maybe", "on off", "mode=on"):
        assert "takes on or off" in bare.refuse(f"%spmd_auto {bad}")
    assert bare.run(WHERE).text == "notebook"


def test_plain_cells_and_other_magics_go_to_the_ranks(auto):
    assert auto.run(WHERE).text == "[0-3] 4"
    assert auto.run("import asyncio\nawait asyncio.sleep(0, world_size)").text == "[0-3] 4"
    assert auto.run("!echo $WORLD_SIZE").text == "[0-3] 4"
    assert auto.run("%env WORLD_SIZE").text == "[0-3] '4'"
    assert "[0-3] 4" in auto.run(f"%%time\n{WHERE}").text
    assert "total(group=None)" in auto.run("total?").text
    assert auto.run("print('''%allocate\n%spmd_status'''[-6:])").text == "[0-3] status"
    assert auto.run("%%local\nget_ipython().history_manager.input_hist_raw[-3]").text == "'total?'"


def test_our_own_magics_stay_in_the_notebook(auto):
    for code, expected in [
        ("# Look.\r\n\r\n%spmd_status  # now\r\n# Done.\r\n", "4 ranks"),
        ("\n# One rank.\n%%spmd ranks=1\r\nprint(rank)\r\n", "[1] 1"),
        ("%spmd mine = rank\n%spmd_pull mine", ""),
        ("%%local\nmine", "[0, 1, 2, 3]"),
        ("%%time\n%%spmd ranks=2\nprint(rank)", "[2] 2"),
        ("%time %spmd ranks=3 print(rank)", "[3] 3"),
        ("%%allocate host=local dry_run\nmodule load cuda", "module load cuda"),
        ("%allocate?", ""),
        ("%%local?", ""),
        ("%load_ext jupyter_spmd", "already loaded"),
        ("%reload_ext jupyter_spmd", ""),
        ("# Nothing.", ""),
        ("", ""),
    ]:
        assert expected in run_exactly(auto, code), code
    assert "0-3" in auto.run("%spmd_auto").text
    assert auto.run(WHERE).text == "[0-3] 4"


def test_a_cell_that_mixes_the_two_is_refused(auto):
    for code in ("ran = 1\n%spmd_pull ran", "for _ in range(2):\n    %spmd ran = 1"):
        assert "Split it in two" in auto.refuse(code)
    assert auto.run("'ran' in globals()").text == "[0-3] False"
    assert auto.run("%%local\nfor n in range(2):\n    %spmd ranks={n} print(rank)").text == (
        "[0] 0\n[1] 1"
    )


def test_a_failure_names_its_cell_and_line_and_can_be_debugged(auto):
    cell = auto.fail("# Rank 2 fails.\nshare = rank - 2\n1 / share")
    assert f"Cell In[{cell.number}], line 3" in cell.text + cell.error
    assert "auto.py" not in cell.text + cell.error
    assert "rank 2" in auto.run("%debug", typed=["q"]).prompts[0]["prompt"]
    cell = auto.fail("fine = 1\nnot fine python")
    assert f"Cell In[{cell.number}], line 2" in cell.text + cell.error


def test_a_cell_that_awaits_can_be_interrupted(auto):
    cell = auto.start("import asyncio\nprint('waiting')\nawait asyncio.Event().wait()")
    cell.until(lambda cell: len(cell.ranks_that_printed("waiting")) == 4)
    auto.interrupt()
    assert cell.finish().error_name == "CellInterrupted"


@pytest.mark.parametrize("state", ["on", "off"])
def test_local_is_a_plain_cell(auto, state):
    auto.run(f"%spmd_auto {state}")
    assert auto.run(f"%%local\n{WHERE}\n6 * 7").text == "notebook\n42"
    assert auto.run("%%local\nimport asyncio\nawait asyncio.sleep(0, _)").text == "42"
    assert auto.run("%%local\n42;").text == auto.run("%%local").text == ""
    assert "notebook" in auto.run(f"%%local\n%%time\n{WHERE}").text
    cell = auto.fail("# Here.\n%%local\n\nfine = 1\n1 / 0")
    assert f"Cell In[{cell.number}], line 5" in cell.error
    assert "----> 5 1 / 0" in cell.error
    assert "takes no options" in auto.refuse("%%local ranks=0\npass")


def test_code_that_was_not_typed_as_a_cell_stays_in_the_notebook(auto):
    def ask(request, code, **options):
        return request(code, reply=True, timeout=PATIENCE_S, **options)["content"]

    for number, options in enumerate([{"silent": True}, {"store_history": False}]):
        code = f"import asyncio; helper = await asyncio.sleep(0, {number})"
        reply = ask(auto.client.execute, code, user_expressions={"it": "helper"}, **options)
        assert reply["user_expressions"]["it"]["data"]["text/plain"] == str(number)
    (auto.home / "nested.ipy").write_text(WHERE)
    assert auto.run("%%local\n%run nested.ipy").text == "notebook"
    assert auto.run(f"%%local\n_ = get_ipython().run_cell({WHERE!r}, True)").text == "notebook"
    auto.run(f"%%capture caught\n%%local\n{WHERE}")
    assert auto.run("%%local\ncaught.stdout").text == "'notebook\\n'"
    assert auto.run("%%local\nget_ipython().check_complete('if 1:')[0]").text == "'incomplete'"


def test_the_spmd_kernel_from_start_to_end(open_notebook, monkeypatch, python_without):
    allocate = f"%allocate host=local python={python_without('torch')}"  # which starts faster
    spec = json.loads((CHECKOUT / "kernelspec" / "kernel.json").read_text())
    monkeypatch.setattr(KernelManager, "kernel_spec", KernelSpec(**spec))
    with monkeypatch.context() as unprepared:  # the kernel has to load the extension itself
        unprepared.setattr("tests.harness.kernel.Notebook.run", lambda *_: None)
        notebook = open_notebook()
    assert notebook.run(WHERE).text == "notebook"
    assert "cell of its own" in notebook.refuse(f"{allocate}\n{WHERE}")
    started = notebook.run(f"procs = 1\n{allocate} procs={{procs}}").text
    assert started.count("plain cells run on rank 0") == 1
    assert notebook.run(WHERE).text == "[0] 1"

    job = notebook.run("%%local\nimport jupyter_spmd\nprint(jupyter_spmd.current().job)").text
    assert "was cancelled" in Terminal(notebook.home, "cancel", job).read()
    refusal = notebook.refuse(WHERE)
    assert all(part in refusal for part in ("has ended", "%allocate", "%%local", "did not run it"))
    assert "run in the notebook until" in notebook.run("%deallocate").text
    assert notebook.run(WHERE).text == "notebook"

    assert "plain cells run on rank 0" in notebook.run(allocate).text
    notebook.run("%%local\njupyter_spmd.current().release()")
    assert notebook.run(WHERE).text == "notebook"


def test_auto_and_tab_in_terminal_ipython(tmp_path, python_without):
    arguments = ["-m", "IPython", "--ext=jupyter_spmd", "--AutoMagics.auto=True"]
    env = os.environ | {"HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    terminal = pexpect.spawn(sys.executable, arguments, env=env, timeout=PATIENCE_S)
    try:
        for keys, expected in [
            ("", "In "),
            (
                f"%allocate host=local python={python_without('torch')}\r",
                "plain cells run on rank 0",
            ),
            ("print('sum', (learning_rate := world_size + 41))\r", r"\[0\] sum 42"),
            ("learning_r\t", "ate"),
            (" + 1\r", r"\[0\] 43"),
            ("exit\r", pexpect.EOF),
        ]:
            terminal.send(keys)
            terminal.expect(expected)
    finally:
        terminal.close(force=True)
