"""The Python API, and the surface that users' code depends on."""

import inspect
import subprocess
import sys
import textwrap

import psutil
import pytest

import jupyter_spmd
from jupyter_spmd.client.session import Options
from jupyter_spmd.notebook.magics.classify_cell import MAGICS
from jupyter_spmd.options.request import OPTIONS


def test_the_public_names():
    assert set(jupyter_spmd.__all__) == {
        "Allocation", "CellError", "CellInterrupted", "CellResult", "RankState", "RankStatus",
        "SpmdError", "Status", "allocate", "current",
        "BatchJob", "BatchState", "BatchStatus", "cancel", "submit", "submitted",
        "Diff", "Finding", "Profile", "RankProfile",
    }  # fmt: skip
    members = {name for name, _ in inspect.getmembers(jupyter_spmd.Allocation) if name[0] != "_"}
    assert members == {
        "debug", "fetch", "follow", "forward", "interrupt", "is_running", "job", "output", "pull",
        "pull_many", "push", "release", "restart", "run", "run_script", "status",
        "stop_forwarding", "sync", "world_size",
        "keep", "resume", "snapshot", "stop_keeping", "diff", "profile",
    }  # fmt: skip
    assert {name for magics in MAGICS for name in magics.magics["line"]} == {
        "allocate", "deallocate", "debug_rank", "spmd", "spmd_fetch", "spmd_forward",
        "spmd_interrupt", "spmd_output", "spmd_pull", "spmd_push", "spmd_restart", "spmd_run",
        "spmd_status", "spmd_submit", "spmd_sync",
        "spmd_keep", "spmd_resume", "spmd_diff", "spmd_profile",
    }  # fmt: skip


def test_allocate_takes_the_options_of_the_magic():
    assert Options.__annotations__.keys() == OPTIONS.keys() - {"dry_run"} | {"env", "from_"}


@pytest.mark.usefixtures("no_torch")
def test_a_program_runs_cells(tmp_path, capsys):
    with jupyter_spmd.allocate(procs=2, host="local", state_dir=tmp_path, env={"A": "b"}) as ranks:
        assert jupyter_spmd.current() is ranks
        assert "2 ranks" in capsys.readouterr().out

        result = ranks.run("import os\nx = rank * 2\nprint(os.environ['A'], x)")
        assert capsys.readouterr().out == "[0-1] b 0…2\n"
        assert (result.merged, result.by_rank) == ("[0-1] b 0…2", {0: "b 0", 1: "b 2"})
        assert (ranks.pull("x"), ranks.pull("x", rank=1)) == ([0, 2], 2)

        with pytest.raises(jupyter_spmd.CellError) as failure:
            ranks.run("print('so far'); 1 / rank;", ranks=[0, 1], quiet=True)
        assert failure.value.failures == {0: "ZeroDivisionError: division by zero"}
        assert failure.value.result.merged == "[0-1] so far"
        assert capsys.readouterr().out == ""

        states = [(rank.state.value, rank.memory > 0) for rank in ranks.status().ranks]
        assert states == [("failed", True), ("done", True)]
    with pytest.raises(jupyter_spmd.SpmdError, match="was released"):
        ranks.run("1")


@pytest.mark.usefixtures("no_torch")
def test_a_program_that_forgets_to_release_leaves_nothing(tmp_path):
    program = f"""
        import jupyter_spmd
        ranks = jupyter_spmd.allocate(host="local", state_dir="{tmp_path}")
        print(ranks.status().ranks[0].pid)
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert not psutil.pid_exists(int(output.split()[-1]))
    assert not list(tmp_path.rglob("secrets.json*"))


@pytest.mark.usefixtures("no_torch")
def test_terminal_ipython_shows_plain_text(tmp_path):
    code = f"%allocate procs=2 host=local state_dir={tmp_path}\n%spmd print('hi', rank)"
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "--ext=jupyter_spmd"]
    assert subprocess.check_output([*command, "-c", code], text=True).endswith("[0-1] hi 0…1\n")


def test_options_complete_and_are_documented(eight):
    def complete(code):
        return eight.client.complete(code, reply=True)["content"]["matches"]

    assert complete("%allocate nodes=2 par") == ["partition="]
    assert complete("%%spmd ra") == ["ranks="]
    text = eight.client.inspect("%allocate", reply=True)["content"]["data"]["text/plain"]
    assert all(f"  {name} " in text for name in OPTIONS)
