import contextlib
import textwrap
import threading
from pathlib import Path

# On a crowded machine, importing torch can take up all of a start on the short partition.
_HURRY = """
SLURM_TIME_FORMAT=%s squeue -h -t PENDING -O JobID,Reason,RestartCnt,SubmitTime,Name:60 |
while read -r job reason restarts requeued name; do
    # A node refuses a job that starts in the second in which it ended there.
    [ "$reason" = BeginTime ] && (($(date +%s) > requeued + 2)) || continue
    longer=
    if ((restarts > 1)) && [ -e "/home/spmd/.jupyter_spmd/runs/${name#spmd-}/checkpoint.pt" ]; then
        longer="Partition=gpu TimeLimit=10"
    fi
    scontrol update JobId="$job" $longer StartTime=now
done; true"""


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def run_folder(cluster, notebook, job):
    """As the tests see it. `job` is an expression in the notebook."""
    return cluster.home / Path(notebook.value(f"{job}.folder")).relative_to(cluster.HOME)


@contextlib.contextmanager
def hurrying(cluster):
    """Spares requeued jobs the two minutes for which SLURM holds them back."""
    done = threading.Event()

    def hurry():
        while not done.wait(1):
            cluster.as_root("login", _HURRY)

    (thread := threading.Thread(target=hurry)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
