"""What it is like inside a rank."""

import json
import os
import subprocess
import sys

import pytest


def test_each_rank_knows_its_place(eight):
    places = eight.by_rank("(rank, local_rank, world_size, str(device))")
    assert places == [(rank, rank % 4, 8, "cpu") for rank in range(8)]


def test_the_environment_has_all_that_torchrun_sets(open_notebook, tmp_path):
    script = tmp_path / "dump.py"
    script.write_text(
        "import json, os\njson.dump(dict(os.environ), open(f'env{os.environ[\"RANK\"]}.json', 'w'))"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, script], cwd=tmp_path, env=os.environ, check=True)
    misled = open_notebook(
        "misled.ipynb", env={"RANK": "99", "MASTER_PORT": "1", "WORLD_SIZE": "0"}
    )
    misled.run("%allocate procs=2")
    ours_to_choose = {
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_ERROR_FILE",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    }
    for rank, ours in enumerate(misled.by_rank("dict(__import__('os').environ)")):
        theirs = json.loads((tmp_path / f"env{rank}.json").read_text())
        added = {name: value for name, value in theirs.items() if os.environ.get(name) != value}
        assert added.keys() >= {"RANK", "LOCAL_WORLD_SIZE"}
        assert not added.keys() - ours.keys()
        for name in added.keys() - ours_to_choose:
            assert ours[name] == added[name], name
        assert ours["MASTER_PORT"] != "1"
    assert not any(misled.by_rank("__import__('torch').distributed.is_initialized()"))


@pytest.mark.usefixtures("no_torch")
def test_a_setting_of_the_recorder_wins_under_its_older_name(notebook):
    notebook.run("%allocate env.TORCH_NCCL_TRACE_BUFFER_SIZE=9")
    ours = notebook.by_rank("[n for n in __import__('os').environ if n.startswith('TORCH_FR_')]")
    assert ours == [["TORCH_FR_DUMP_ON_TIMEOUT"]]


@pytest.mark.parametrize(
    "fork", ["1", pytest.param("0", marks=pytest.mark.slow)], ids=["forked", "fresh"]
)
def test_ranks_draw_different_random_numbers(notebook, fork):
    notebook.run(f"%allocate procs=3 env.JUPYTER_SPMD_FORK={fork}")
    notebook.run("%spmd import random, numpy, torch")
    for draw in ("random.random()", "numpy.random.rand()", "torch.rand(1, dtype=float).item()"):
        assert len(set(notebook.by_rank(draw))) == 3, draw


@pytest.mark.usefixtures("no_torch")
def test_each_rank_has_its_own_cpus(notebook):
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    notebook.run("%allocate procs=2")
    first, second = notebook.by_rank("__import__('os').sched_getaffinity(0)")
    assert len(first) == len(second) == len(cpus) // 2
    assert not first & second


def test_ranks_chooses_where_a_cell_runs(eight):
    eight.run("%spmd visits = []")
    eight.run("%%spmd ranks=0-2,6\nvisits.append('some')")
    eight.run("%%spmd ranks=leaders\nvisits.append('leader')")
    eight.run("chosen = 7\n%spmd ranks={chosen} visits.append('one')")
    assert eight.by_rank("visits") == [
        ["some", "leader"], ["some"], ["some"], [], ["leader"], [], ["some"], ["one"],
    ]  # fmt: skip


@pytest.mark.parametrize(
    "option", ["--ranks=0,2", "--ranks 0,2", "ranks = 0,2", "ranks=[0, 2]", "Ranks='0,2'"]
)
def test_spellings_of_ranks_before_one_line_of_code(eight, option):
    assert eight.run(f"%spmd {option} print(1)").text == "[0,2] 1"


def test_a_variable_may_be_called_ranks(eight):
    assert eight.run("%spmd ranks = [0, 2]; ranks").text == "[0-7] [0, 2]"


def test_reset_keeps_the_predefined_variables(eight):
    eight.run("%spmd %reset -f")
    assert eight.by_rank("rank") == list(range(8))


@pytest.mark.slow
@pytest.mark.usefixtures("no_torch")
def test_an_environment_that_was_activated_in_vain_is_pointed_out(notebook, python_without):
    activate = python_without("nothing").with_name("activate")
    assert "add python=python" in notebook.run(f"%%allocate\nsource {activate}").text


def test_code_is_never_expanded_from_the_notebook(eight):
    cell = eight.run("loss = 'notebook'\n%spmd loss = 'rank'; print(f'{loss} $loss')")
    assert cell.text == "[0-7] rank $loss"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("!echo shell $LOCAL_WORLD_SIZE", "[0] shell 4"),
        ("%env WORLD_SIZE", "[0] '8'"),
        ("len?", "Return the number of items in a container."),
        ("import asyncio\nawait asyncio.sleep(0, 'awaited')", "[0] 'awaited'"),
        ("%%time\nx = 1", "Wall time"),
        ("import sys\nhasattr(sys, 'ps1')", "[0] False"),
    ],
)
def test_a_rank_is_an_ipython_shell(eight, code, expected):
    assert expected in eight.run(f"%%spmd ranks=0\n{code}").text


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("def broken(:", "SyntaxError"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("exit()", "A rank cannot exit by itself"),
        ("%no_such_magic", "not found"),
        pytest.param("def deep(): deep()\ndeep()", "RecursionError", marks=pytest.mark.slow),
        ("%%capture\n1 / 0", "ZeroDivisionError"),
        ("open(f'f{rank}.py', 'w').write('1 / 0')\n%run f{rank}.py", "ZeroDivisionError"),
        ("%debug", "nothing to debug"),
        ("pass\n%debug", "Use %debug_rank right after"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise ValueError('x' * 10**7)", "ValueError"),
        ("class Odd(Exception):\n  def __str__(self): 1 / 0\nraise Odd", "Odd"),
    ],
)
def test_mistakes_cost_no_variables(eight, mistake, expected):
    eight.run("%spmd kept = rank")
    error = eight.fail(f"%%spmd\n{mistake}").error
    assert expected in error
    assert len(error) < 250_000
    assert eight.by_rank("kept") == list(range(8))


def test_a_rank_that_closes_its_output_can_print_again(eight):
    eight.run("%%spmd\nimport sys\nsys.stdout.close()")
    assert eight.run("%spmd print('heard')").text == "[0-7] heard"


def test_a_setting_that_comes_too_late_is_pointed_out(eight):
    cell = eight.run("%%spmd\nimport os\nos.environ['MKL_NUM_THREADS'] = '3'")
    assert cell.text.startswith("[0-7] Warning: this rank read MKL_NUM_THREADS as it started")


def test_process_groups_can_be_made_again_and_again(eight):
    cell = eight.run("""
        %%spmd
        import torch, torch.distributed as dist
        for attempt in range(3):
            dist.init_process_group()
            total = torch.ones(1)
            dist.all_reduce(total)
            dist.destroy_process_group()
        total.item()
    """)
    assert cell.text == "[0-7] 8.0"


def test_input_is_asked_in_the_notebook(eight):
    cell = eight.run("%%spmd ranks=5\nprint('hello', input('name? '))", typed=["there"])
    assert (cell.prompts[0]["prompt"], cell.text) == ("[5] name? ", "[5] hello there")
    assert "EOFError" in eight.fail("%%spmd ranks=5\ninput()", stdin=False).error


def test_without_torch_the_ranks_still_run(notebook, python_without):
    banner = notebook.run(f"%allocate procs=2 python={python_without('torch')}").text
    assert "CPU, because this Python has no torch" in banner
    assert notebook.by_rank("(rank, device)") == [(0, "cpu"), (1, "cpu")]


@pytest.mark.usefixtures("no_torch")
def test_env_and_cwd_are_the_ranks(notebook, tmp_path):
    (tmp_path / "my work").mkdir()
    notebook.run(r"""%allocate cwd="~/my work" env.A="$HOME/x $(id)" env.B='$HOME' env.C=r$RANK""")
    notebook.run("%spmd import os")
    assert notebook.by_rank("(os.getcwd(), *map(os.getenv, 'ABC'))") == [
        (f"{tmp_path}/my work", f"{tmp_path}/x $(id)", "$HOME", "r0")
    ]
