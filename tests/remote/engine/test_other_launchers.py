"""Code and lines that were written for one process, or for another launcher."""

import sys
import zipfile

import pytest


def wheel(folder, version):
    name = f"tiny-{version}"
    files = {
        "tiny.py": f"VERSION = {version}",
        f"{name}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n",
        f"{name}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{name}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


def test_timeit_chooses_one_number_of_loops(four):
    four.run("""
        %%spmd
        def step():
            dist.all_reduce(ones(), async_op=True)
            time.sleep(0.25 if rank == 1 else 0.03)
        timed = %timeit -q -o -r 1 step()
    """)
    assert len(set(four.by_rank("timed.loops"))) == 1
    assert four.by_rank("total()") == [10] * 4


def test_pip_runs_once_for_each_environment(notebook, python_without, tmp_path):
    notebook.run(f"%allocate nodes=2 procs=2 host=local python={python_without('torch')}")
    notebook.run(f"%spmd %pip install -q --no-index {wheel(tmp_path, 1)}")
    upgraded = notebook.run(f"%spmd !python -m pip install --no-index {wheel(tmp_path, 2)}")
    (line,) = [line for line in upgraded.text.split("\n") if "Successfully installed" in line]
    assert line[1:3] in ("0]", "1]", "2]", "3]")
    assert notebook.by_rank("__import__('tiny').VERSION") == [2] * 4
    assert "tiny" not in sys.modules
    failed = notebook.fail("%spmd %pip install -q --no-index no-such-package")
    assert "failed on ranks 0-3" in failed.error
    assert "The install failed with status 1" in failed.error


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("ranks=trainers print(1)", "'trainers' is not a rank"),
        ("ranks=0 wait=never print(1)", "wait= takes true or false"),
        ("rnaks=0 print(1)", "Did you mean ranks=?"),
        ("view=mine !ls", "view= takes merged"),
    ],
)
def test_a_mistyped_option_is_not_sent_as_code(bare, line, named):
    assert named in bare.refuse(f"%spmd {line}")


def test_an_assignment_is_still_code(bare):
    bare.run("%spmd view=rank if rank else 7")
    assert bare.by_rank("view") == [7, 1, 2, 3]


def test_spawning_from_every_rank_gets_a_warning(bare):
    spawn = "torch.multiprocessing.start_processes(abs, nprocs=2, start_method='fork');"
    assert bare.run(f"%spmd ranks=0 {spawn}").text == ""
    said = bare.run(f"%spmd {spawn}").text
    assert "each of 4 ranks is starting 2 processes of its own" in said
    assert "should run once, with `%%spmd ranks=0`" in said
