"""Batch jobs among sites' habits."""

import pytest

from ...harness.waiting import eventually
from ...schedulers.test_quirks import NO_ANSWER, TIMES_OUT, Site
from ...schedulers.test_slurm import hosts_file
from .projects import write


@pytest.mark.slow
def test_wrapped_and_failing_commands(cluster):
    cluster.write("alone/t.py", "")
    site = Site(cluster)
    notebook, line = site.notebook, "job = %spmd_submit launcher=srun sbatch=--hold t.py"
    try:
        site.replace("sbatch", TIMES_OUT)
        notebook.run(f"os.chdir('alone')\n{line}")
        assert cluster.jobs() == [notebook.value("job.job")]
        site.replace("squeue", NO_ANSWER)
        assert notebook.value("job.status().state.value") == "unknown"
        assert "nothing was cancelled" in notebook.refuse("job.cancel()")
        site.restore()
        notebook.run("job.cancel()")

        site.replace("sbatch", 'printf "Hours left:\\n5000\\n$($real "$@");west\\nBye\\n"')
        for command in ("squeue", "scancel"):  # without slurmdbd, SLURM refuses --clusters
            site.replace(command, "echo CLUSTER: west; $real ${@/--clusters=west}")
        notebook.run(f"{line}\njob.cancel()")
        assert all("--clusters=west" in c for c in site.calls("squeue") + site.calls("scancel"))
    finally:
        site.restore()
        notebook.close()
    eventually(cluster.is_clean)


def test_the_first_nodes_name_resolves_to_loopback_on_another(laptop, cluster):
    write(laptop.home, {"t.py": "import os; print(os.environ['MASTER_ADDR'])"})
    with hosts_file(cluster, "node2", r"s/^\S*\(\s.*node1\)/127.0.1.1\1/"):
        laptop.run("job = %spmd_submit launcher=srun nodes=2 t.py\njob.wait()")
    first, second = laptop.value("job.logs(2)").split()
    assert first == second
    assert first.endswith(".11")
