"""Warnings and limits that the docs promise, and advice that fits the case."""

import shutil
import subprocess
import sys

from ..harness.waiting import eventually


def test_a_debuggers_output_keeps_to_the_limits(bare):
    bare.fail("%spmd data = list(range(10**6)); 1 / 0")
    typed = [
        "p data",
        "print(*data, sep='\\n')",
        *["print(*data[:30000], sep='\\n')"] * 9,
        "p 6 * 7",
    ]
    printed = bare.run("%debug_rank 0", typed=[*typed, "q"]).printed
    assert "… (line cut)" in printed
    assert "… the rest is left out" in printed
    assert max(map(len, printed.split("\n"))) < 10_100
    assert len(printed) < 600_000
    assert printed.rstrip().endswith("42")


def test_gradients_are_mentioned_only_after_a_backward_pass(four):
    four.run("""
        %%spmd
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(ones()).backward(); optimizer.step()
    """)
    assert "Gradients" not in four.fail("%spmd model.module(ones(1 + (rank == 2)))").error
    assert "Gradients" in four.fail("%spmd model(ones()).backward(); assert rank != 2").error


def test_fewer_ranks_than_gpus(no_torch, notebook):
    (notebook.home / "s.py").write_text("")
    banner = notebook.run("%allocate --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 name=few").text
    assert "each node has 1 rank for its 2 GPUs" in banner
    assert "`%spmd_restart nodes=2 procs=2`" in notebook.refuse("%spmd_run procs=2 s.py")
    notebook.run("%spmd_restart procs=2\n%spmd print('rank', rank)")
    state = f"--state-dir={notebook.home}/.jupyter_spmd"
    command = [
        sys.executable,
        "-c",
        "from jupyter_spmd.cli import main; main()",
        "output",
        "few",
        state,
    ]
    eventually(lambda: "rank 3" in subprocess.check_output(command, text=True))


def test_a_journal_that_cannot_be_written(no_torch, notebook):
    setup = "ln -s /dev/full $spmd_folder/journal.jsonl"
    notebook.run(f"%allocate host=local setup='{setup}'")
    said = notebook.run("%spmd 1").text + notebook.run("%spmd 2").text
    assert said.count("The output journal is no longer written: No space left on device") == 1


def test_a_state_folder_that_was_deleted(no_torch, open_notebook):
    first = open_notebook()
    first.run("%allocate host=local\n%spmd kept = 1")
    shutil.rmtree(first.home / ".jupyter_spmd")
    assert "has been deleted" in first.refuse("%spmd_restart cold")
    assert first.by_rank("kept") == [1]
    job = first.value("jupyter_spmd.current().job")
    said = open_notebook().run("%allocate host=local").text
    assert f"the local allocation {job} is still running for this notebook" in said


def test_a_traceback_has_only_the_last_of_torchs_frames(bare):
    bare.run("%spmd model = torch.nn.Sequential(torch.nn.Linear(2, 2))")
    error = bare.fail("%spmd model(ones(3))").error
    assert error.count("torch/nn/modules/") == 1
    assert "F.linear(input, self.weight, self.bias)" in error
    bare.run("%spmd %xmode Verbose")
    try:
        assert "_call_impl" in bare.fail("%spmd ranks=0 model(ones(3))").error
    finally:
        bare.run("%spmd %xmode Context")
