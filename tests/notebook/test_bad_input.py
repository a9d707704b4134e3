"""Mistakes get a short message with the cause and the next step, and harm nothing."""

import pytest


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%allocate node=2", "no option 'node'. Did you mean nodes=?"),
        ("%allocate colour=red", "It takes nodes, gpus"),
        ("%allocate nodes=0", "nodes= takes a whole number from 1"),
        ("%allocate nodes=1 procs=4 host=local", "it has nodes=2 where this has nodes=1"),
        ("%allocate nodes=2 procs=4 host=elsewhere", "run %deallocate first"),
        ("%%spmd ranks=8\n1", "There is no rank 8: this allocation has ranks 0-7."),
        ("%%spmd rank=1\n1", "Did you mean ranks=?"),
        ("%%spmd ranks=3-1\n1", "Write 1-3"),
        ("%spmd", "needs code"),
        ("%spmd ranks=0; kept = None", "could be an option or an assignment"),
        ("%spmd rank=0; kept = None", "could be an option or an assignment"),
        ("%spmd rank=0 kept = None", "Did you mean ranks=?"),
        ("%%allocate\n#SBATCH --time=soon", "the cell cannot be followed"),
        ("%allocate dry_run --exclusive", 'sbatch="--exclusive'),
        ("%spmd_pull kept rank=-1", "There is no rank -1"),
        ("%deallocate later=true", "has no option"),
        ("jupyter_spmd.current().run('#' * 2**23)", "the limit is"),
    ],
)
def test_a_held_allocation_is_not_harmed(eight, code, expected):
    eight.run("%spmd kept = rank")
    assert expected in eight.refuse(code)
    assert eight.by_rank("kept") == list(range(8))


def test_before_allocate(notebook):
    for code in ("%%spmd\n1", "%spmd 1", "%debug_rank 0", "%spmd_pull x", "%spmd_status"):
        assert "Run %allocate first" in notebook.refuse(code)
    assert "Nothing is held" in notebook.run("%deallocate").text


def test_a_start_that_fails_says_why_and_leaves_nothing(notebook, python_without):
    bare = python_without("ipykernel")
    for line, expected in {
        f"%allocate python={bare}": f"{bare} has no ipykernel. Install it there, or pass python=",
        f"%allocate python={bare} setup=true": f"local0: {bare} has no ipykernel.",
        "%allocate python=/no/python": "there is no Python at /no/python",
        "%allocate cwd=/no/folder": "The working folder /no/folder cannot be entered",
        "%allocate cwd=~/nope": "The working folder ~/nope cannot be entered",
        "%%allocate\ntrue\ngrep -q x /dev/null\ntrue": "status 1, at: grep -q x /dev/null",
        "%allocate state_dir=/proc/nowhere": "pass another state_dir=",
        "%allocate nodes=100": "One machine runs at most 16 nodes",
    }.items():
        assert expected in notebook.refuse(line)
    assert not list(notebook.home.rglob("secrets.json*"))
    assert "Run %allocate first" in notebook.refuse("%spmd 1")


def test_a_broken_torch_shows_its_error(notebook, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "torch.py").write_text("raise ImportError('libcudnn is missing')")
    message = notebook.refuse("%allocate env.PYTHONPATH=~/broken")
    assert "while importing torch" in message
    assert "ImportError: libcudnn is missing" in message
