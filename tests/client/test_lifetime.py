"""Who holds an allocation, when it ends, and what it leaves."""

import gzip
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from ..harness.command import jupyter_spmd
from ..harness.waiting import eventually, is_alive


def family_of(notebook):
    script = psutil.Process(int(notebook.value("jupyter_spmd.current().job")))
    return [script, *script.children(recursive=True)]


def test_loading_and_using_the_extension_imports_no_torch(notebook):
    notebook.run("%allocate\n%spmd 1\n%spmd_status")
    assert notebook.value("'torch' in __import__('sys').modules") is False


@pytest.mark.usefixtures("no_torch")
def test_the_same_line_re_attaches_also_after_a_kernel_restart(open_notebook):
    first = open_notebook()
    first.run("%allocate procs=2\n%spmd kept = rank + 10")
    assert "The variables were kept" in first.run("%allocate procs=2").text
    first.kill()

    second = open_notebook()
    assert "it has procs=2 where this has procs=3" in second.refuse("%allocate procs=3")
    assert "The variables were kept" in second.run("%allocate --procs 2").text
    assert second.by_rank("kept") == [10, 11]


@pytest.mark.usefixtures("no_torch")
def test_restart_leaves_a_cell_running_and_its_output_is_all_there(notebook, gate):
    notebook.run("%allocate procs=2")
    cell = notebook.start(f"%%spmd\nprint('before')\n{gate.wait}\nprint('after'); kept = rank")
    cell.until(lambda cell: cell.live == "[0-1] before")
    notebook.restart()
    assert "Last cell: [0-1] running" in notebook.run("%allocate procs=2").text
    cell = notebook.start("%spmd_output").until(lambda cell: cell.live == "[0-1] before")
    gate.open()
    assert cell.finish().text == "[0-1] before\n[0-1] after"
    assert notebook.by_rank("kept") == [0, 1]


@pytest.mark.usefixtures("no_torch")
def test_a_name_hands_an_allocation_to_another_notebook(open_notebook):
    first, second = open_notebook("first.ipynb"), open_notebook("second.ipynb")
    first.run("%allocate procs=2 name=shared\n%spmd kept = 1")
    second.run("%allocate name=shared")
    assert second.by_rank("kept") == [1, 1]
    for code in ("%spmd 1", "%deallocate"):
        assert "Another notebook has taken control" in first.refuse(code)
    assert second.by_rank("kept") == [1, 1]


@pytest.mark.slow
def test_two_notebooks_get_their_own_ranks_though_port_29500_is_taken(open_notebook):
    with socket.socket() as squatter:
        with suppress(OSError):  # someone else has taken it for us
            squatter.bind(("127.0.0.1", 29500))
            squatter.listen()
        notebooks = [open_notebook(name) for name in ("first.ipynb", "second.ipynb")]
        for notebook in notebooks:
            notebook.run("%allocate procs=2")
            notebook.run("%spmd import torch.distributed as dist; dist.init_process_group()")
    notebooks[0].run("%deallocate")
    assert notebooks[1].run("%spmd dist.barrier(); dist.get_world_size()").text == "[0-1] 2"


@pytest.mark.usefixtures("no_torch")
def test_deallocate_ends_all_that_the_ranks_started_and_nothing_else(notebook):
    bystander = subprocess.Popen(["sleep", "999"])
    try:
        notebook.run("%allocate procs=2")
        notebook.run("""
            %%spmd
            import atexit, pathlib, subprocess
            daemon = "trap '' TERM; setsid sleep 999 >/dev/null 2>&1 & echo $!"
            pid = int(subprocess.check_output(daemon, shell=True))
            atexit.register(pathlib.Path(f"exited{rank}").touch);
        """)
        ours = family_of(notebook) + list(map(psutil.Process, notebook.by_rank("pid")))
        notebook.run("%deallocate")
        assert not list(filter(is_alive, ours))
        assert bystander.poll() is None
        assert len(list(notebook.home.glob("exited*"))) == 2
        assert "was released" in notebook.refuse("%spmd 1")
    finally:
        bystander.kill()
        bystander.wait()


def test_a_restart_finishes_the_files_that_ranks_left_open(bare):
    bare.run("""
        %%spmd ranks=0
        import ctypes, gzip, os, pathlib
        class Last:
            def __del__(self, touch=pathlib.Path("finalised").touch):
                touch()
        last, own = Last(), open("own.txt", "w")
        os.plain, os.zipped = open("module.txt", "w"), gzip.open("module.gz", "wt")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
        for file in (own, os.plain, os.zipped):
            file.write("kept")
    """)
    bare.run("%spmd_restart")
    texts = [(bare.home / name).read_text() for name in ("own.txt", "module.txt", "c.txt")]
    assert texts == ["kept"] * 3
    assert gzip.decompress((bare.home / "module.gz").read_bytes()) == b"kept"
    assert (bare.home / "finalised").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_torch")
def test_after_a_killed_kernel_linger_ends_it_but_not_in_mid_cell(notebook, gate):
    notebook.run("%allocate procs=2 linger=1s")
    ours = family_of(notebook)
    cell = notebook.start(f"%%spmd\nprint('in')\n{gate.wait}\n!sleep 4; touch finished$RANK")
    cell.until(lambda cell: cell.live == "[0-1] in")
    notebook.kill()
    gate.open()
    eventually(lambda: not any(map(is_alive, ours)))
    assert len(list(notebook.home.glob("finished*"))) == 2
    assert not list(notebook.home.rglob("secrets.json*"))


@pytest.mark.usefixtures("no_torch")
def test_a_rank_that_dies_is_named_and_the_others_keep_their_variables(notebook):
    notebook.run("%allocate procs=3\n%spmd kept = rank")
    cell = notebook.fail("%%spmd\nimport ctypes\nif rank == 1: ctypes.string_at(0)")
    assert "Rank 1 died: it was killed by SIGSEGV on local0" in cell.error
    assert "in string_at" in cell.error
    assert "ranks=0,2" in notebook.refuse("%spmd 1")
    assert "[1] dead" in notebook.run("%allocate procs=3").text
    assert notebook.run("%spmd ranks=0,2 kept").text == "[0,2] 0…2"


@pytest.mark.usefixtures("no_torch")
def test_the_command_lists_and_cancels(notebook):
    def command(*arguments):
        state = ["--host=local", f"--state-dir={notebook.home}/.jupyter_spmd"]
        return jupyter_spmd(*arguments, *state)[1]

    notebook.run("%allocate procs=2 name=forgotten")
    ours = family_of(notebook)
    assert command("list") == f"{ours[0].pid}  running  2 ranks  name forgotten\n"
    assert "No allocation has" in command("cancel", "other")
    assert "was cancelled" in command("cancel", "forgotten")
    assert not list(filter(is_alive, ours))
    assert "No allocations" in command("list")
    assert "has ended" in notebook.refuse("%spmd 1")
    notebook.run("%allocate")


@pytest.mark.slow
def test_a_renamed_notebook_keeps_its_ranks_or_is_told_of_them(open_notebook, python_without):
    line = f"%allocate host=local python={python_without('torch')}"
    first = open_notebook("Untitled.ipynb")
    first.run(f"{line}\n%spmd kept = 1")
    job = first.value("jupyter_spmd.current().job")
    first.restart()
    first.run("%env JPY_SESSION_NAME=train.ipynb")
    assert "variables were kept" in first.run(line).text
    first.kill()

    later = open_notebook("train.ipynb")
    text = later.run(line).text
    assert "still held for Untitled.ipynb" in text
    assert f"`%allocate job={job} host=local`" in text
    later.run(f"%deallocate\n%allocate job={job} host=local")
    assert later.by_rank("kept") == [1]


@pytest.mark.slow
def test_a_copy_of_a_notebook_is_not_told_to_end_the_originals_ranks(open_notebook, python_without):
    line = f"%allocate host=local name=train python={python_without('torch')}"
    original, copy = open_notebook(), open_notebook("copy.ipynb")
    original.run(f"{line}\n%spmd kept = 1")
    assert "in use by another notebook" in copy.refuse(f"{line} procs=2")
    assert "Nothing is held" in copy.run("%deallocate").text
    assert original.by_rank("kept") == [1]
