import pytest

from ..harness.kernel import NotebookOnCluster
from ..harness.waiting import eventually


@pytest.fixture
def hold(tidy, cluster):
    """Starts jobs of the user's own, and cancels them afterwards."""
    jobs = []

    def hold_one(flags, running=True):
        jobs.append(job := cluster.shell(f"sbatch --parsable {flags} --wrap 'sleep 999'"))
        eventually(lambda: not running or cluster.shell(f"squeue -h -o %T -j {job}") == "RUNNING")
        return job

    yield hold_one
    cluster.shell(f"scancel {' '.join(jobs)}")


@pytest.fixture
def open_on_cluster(tidy, cluster):
    opened = []

    def open_one(*arguments, **options):
        opened.append(NotebookOnCluster(cluster, *arguments, **options))
        return opened[-1]

    yield open_one
    for notebook in opened:
        notebook.close()
