"""The notebooks that need frameworks or take long."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from jupyter_spmd.output.wording import without_colour

from ..conftest import unavailable
from ..schedulers.test_containers import BOX
from .conftest import EXAMPLES, OFFLINE_OPTIONS, needs


@pytest.mark.parametrize("name", ["parallelism", "fine_tuning", "resuming", "jax", "torchtitan"])
def test_the_saved_output_is_whole_and_needs_no_kernel(name):
    text = (EXAMPLES / f"{name}.ipynb").read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "was released" in str(cells[-1]["outputs"])
    assert not re.findall(r"/(?:tmp|root|Users)/\S*|widget-view", text)


def test_every_kind_of_parallelism_trains_to_the_same_loss(run_example, tmp_path):
    needs("matplotlib")
    shown = run_example("parallelism.ipynb")
    assert len(re.findall(r"\[0-3\] all_reduce of .* MB/s", shown)) == 3
    losses = {run: float(loss) for run, loss in re.findall(r"(\w+ on \d): loss=(\S+)", shown)}
    assert len(losses) == 6 * 3
    assert losses == pytest.approx(dict.fromkeys(losses, losses["ddp on 1"]), abs=2e-3)
    assert losses["ddp on 1"] < 3.5  # guessing scores log(64) = 4.16
    held = dict(re.findall(r"(\w+)=(\S+)", re.search("MB on 4 ranks: (.*)", shown)[1]))
    for split in ("pipeline", "tensor_parallel", "fsdp2"):
        assert float(held[split]) < float(held["ddp"]) / 3
    assert "with 2 Axes>" in shown
    assert "[0-3] 5 calls of c10d::_reduce_scatter_base_" in shown
    trace = json.loads((tmp_path / "examples/traces/fsdp2-trace.json").read_text())
    assert any(event["name"].startswith("FSDP::") for event in trace["traceEvents"])


def test_fine_tuning_goes_on_from_the_step_that_failed(run_example):
    needs("transformers")
    before, _, after = run_example("fine_tuning.ipynb").partition("failed on rank 1: ValueError")
    assert re.findall(r"\[0-1\] step (\d)", before) == list("0123")
    assert "(4, {'text': None})" in after
    assert re.findall(r"\[0-1\] step (\d)", after) == list("4567")
    assert re.search(r"\[0-1\] optimizer steps: 8\n\[0-1\] checksum: -?[\d.]+\n", after)
    assert "is waiting in the queue" not in before
    assert "[0-1] 'Job 99 is waiting in the queue" in after


def test_fine_tuning_survives_a_kill_and_the_jobs_end(run_example):
    needs("transformers")
    shown = run_example("resuming.ipynb")
    assert "Rank 1 is back. Resumed from step 3" in shown
    assert int(re.search(r"Resumed from step (\d+) of job", shown)[1]) > 7
    resumed, undisturbed = re.findall(r"\[0-1\] checksum: -?[\d.]+\n", shown)
    assert resumed == undisturbed


def test_jax_learns_from_all_ranks_in_containers_with_no_environment(tidy, cluster, run_example):
    needs("jax")
    if not shutil.which("bwrap"):
        unavailable("the container tests need bubblewrap")
    # The nodes cannot keep bytecode, so each rank would compile all of JAX.
    subprocess.run([sys.executable, "-c", "import jax"], check=True)
    wrap = f"{BOX} --clearenv --bind ~/.jupyter_spmd ~/.jupyter_spmd"
    options = f'{cluster.options} {OFFLINE_OPTIONS} nodes=2 gpus=2 wrap="{wrap}"'
    shown = run_example("jax.ipynb", "--allocate", options)
    assert re.search(r"process .* of 4 is on node", shown)
    assert "[0-3] SLURM's commands are in sight: False" in shown
    assert "[0-3] 64 of 256 rows are here" in shown
    assert "weights: [1. 2. 3. 4.]" in shown


def test_torchtitan_has_the_losses_that_torchrun_gives(tidy, cluster, run_example, tmp_path):
    needs("torchtitan")
    cluster.shell("mkdir -p titan-project")
    options = f"{cluster.options} {OFFLINE_OPTIONS} env.HF_HUB_OFFLINE=1 cwd=~/titan-project"
    shown = run_example("torchtitan.ipynb", "--allocate", f"{options} nodes=2 gpus=1")
    assert "dp_shard=2" in shown

    cells = json.loads((EXAMPLES / "torchtitan.ipynb").read_text(encoding="utf-8"))["cells"]
    (line,) = (text for c in cells if (text := "".join(c["source"])).startswith("%spmd_run"))
    script, *arguments = shlex.split(line.replace("\\\n", ""))[1:]
    for inputs in ("titan/tok", "titan/data"):
        shutil.copytree(cluster.home / "titan-project" / inputs, tmp_path / inputs)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    expected = subprocess.check_output(
        [*torchrun, EXAMPLES / script, *arguments],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)},
        text=True,
    )
    losses = steps_of(shown)
    assert losses == steps_of(without_colour(expected))
    assert [step for step, *_ in losses] == [1, 2, 3, 4, 5, 6]
    assert losses[-1][1] < losses[0][1] - 0.2


def steps_of(log):
    found = re.findall(r"step: +(\d+) +loss: +([\d.]+) +grad_norm: +([\d.]+) ", log)
    return sorted({tuple(map(float, each)) for each in found})
