"""Time limits and preemption. The jobs of a test wait for SLURM's timers side by side."""

import re

import pytest

from ...harness.waiting import eventually
from .projects import hurrying, run_folder, write

# Each start prints what it found, and the second finishes. Its argument is what it handles.
SCRIPT = """
    import os, pathlib, signal, subprocess, sys
    saved = pathlib.Path(os.environ["SPMD_RUN_DIR"], f"saved-{os.environ['RANK']}")
    def say(text):
        os.write(1, f"{text}\\n".encode())
    def save(*_):
        saved.write_text("on a signal")
        child.kill()
        os._exit(0)
    if saved.exists() and "forever" not in sys.argv:
        say(f"resumed, saved {saved.read_text()}")
        sys.exit()
    child = subprocess.Popen(["sleep", "999"])
    if sys.argv[1] != "nothing":
        signal.signal(signal.Signals[sys.argv[1]], save)
    saved.write_text("in passing")
    say("working")
    say(f"its child ended with {child.wait()}")
    signal.pause()
"""
ENDS_AFTER_THE_WARNING = """
    import os, pathlib, signal, time
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    while not pathlib.Path(os.environ["SPMD_RUN_DIR"], "gate").exists():
        time.sleep(0.05)
"""


def log_of(cluster, notebook, job):
    log = run_folder(cluster, notebook, job) / "job.log"
    return lambda: log.read_text() if log.exists() else ""


def test_the_time_limit(laptop, cluster):
    write(laptop.home, {"work.py": SCRIPT, "ends.py": ENDS_AFTER_THE_WARNING})
    short = "%spmd_submit partition=short launcher=srun"
    laptop.run(f"""
        handles = {short} nodes=2 procs=2 work.py SIGUSR1
        other = {short} sbatch=--signal=B:USR2@25 work.py SIGUSR2
        ignores = {short} work.py nothing
        bounded = {short} requeue=1 work.py SIGUSR1 forever
        ends = {short} setup="trap 'echo mine' EXIT" ends.py
        once = {short} requeue=0 work.py nothing
    """)
    ignores, ends = log_of(cluster, laptop, "ignores"), log_of(cluster, laptop, "ends")
    eventually(lambda: "working" in ignores())
    cluster.shell(f"scancel --full --signal=USR1 {laptop.value('ignores.job')}")  # as --signal does
    eventually(lambda: "s are left" in ends())
    (run_folder(cluster, laptop, "ends") / "gate").touch()
    with hurrying(cluster):
        starts = laptop.value("[job.wait().starts for job in (handles, other, ignores, ends)]")
        assert starts == [2, 2, 2, 1]
        assert "1 time. The script was stopped or warned before it ended, and requeue=1 is" in (
            laptop.refuse("bounded.wait()")
        )
    assert "timeout. The script was stopped" in laptop.refuse("once.wait()")
    assert laptop.value("handles.logs()").count("resumed, saved on a signal") == 4
    assert re.search(r"2[0-9] s are left(?s:.*)on a signal", laptop.value("other.logs()"))
    before, _, after = ignores().partition("Time is nearly up")
    assert "s are left" in before
    assert "ended with" not in before
    assert "resumed, saved in passing" in after
    eventually(lambda: not cluster.secrets())


@pytest.fixture
def preempting(cluster):
    def set_up(settings):
        cluster.as_root("login", f"scontrol update PartitionName=preemptible {settings}")

    yield set_up
    set_up("PreemptMode=REQUEUE GraceTime=0")


@pytest.mark.parametrize("site", ["PreemptMode=REQUEUE", "PreemptMode=CANCEL", "GraceTime=60"])
def test_preemption(laptop, cluster, preempting, site):
    preempting(site)
    write(laptop.home, {"work.py": SCRIPT})
    line = "%spmd_submit partition=preemptible launcher=srun gpus=4 procs=1 env.A=b"
    laptop.run(f"""
        resumes = {line} work.py SIGTERM
        bounded = {line} requeue=1 work.py SIGTERM forever
    """)
    resumes, bounded = log_of(cluster, laptop, "resumes"), log_of(cluster, laptop, "bounded")
    with hurrying(cluster):
        eventually(lambda: "working" in resumes() and "working" in bounded())
        cluster.shell("srun --nodes=2 --gpus-per-node=4 true")
        assert laptop.value("resumes.wait().starts") == 2
        eventually(lambda: bounded().count("working") == 2)
        cluster.shell("srun --nodes=2 --gpus-per-node=4 true")
        assert "preempted, requeued 1 time" in laptop.refuse("bounded.wait()")
    assert "resumed, saved on a signal" in resumes()


def test_scancel_is_final_also_after_the_warning(laptop, cluster):
    heeds = """
        import os, signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
        if os.fork():  # as for a DataLoader worker, which has the handler too
            print("working")
        time.sleep(999)
    """
    write(laptop.home, {"heeds.py": heeds})
    laptop.run("job = %spmd_submit launcher=srun heeds.py")
    log, job = log_of(cluster, laptop, "job"), laptop.value("job.job")
    eventually(lambda: "working" in log())
    cluster.shell(f"scancel --signal=URG {job}")
    eventually(lambda: "heard" in log())
    cluster.shell(f"scancel {job}")
    eventually(lambda: not (cluster.jobs() or cluster.secrets()))
    assert laptop.value("job.status().state.value, job.status().starts") == ("cancelled", 1)
    assert log().count("heard") == 1


def test_signals_reach_the_script_where_slurm_signals_only_its_tasks(laptop, cluster):
    hears = """
        import os, signal, time
        def hear(number, _):
            os.write(1, f"heard {signal.Signals(number).name}\\n".encode())
            if number == signal.SIGTERM:
                os._exit(0)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, hear)
        os.write(1, b"working\\n")
        time.sleep(999)
    """
    write(laptop.home, {"hears.py": hears})
    laptop.run("""
        plain = %spmd_submit requeue=0 launcher=srun hears.py
        wrapped = %spmd_submit requeue=0 launcher=srun wrap="bwrap --dev-bind / / --unshare-pid --proc /proc" hears.py
        launched = %spmd_submit requeue=0 hears.py
    """)  # noqa: E501
    logs = [log_of(cluster, laptop, job) for job in ("plain", "wrapped", "launched")]
    eventually(lambda: all("working" in log() for log in logs))
    for sent, heard in (("URG", "USR1"), ("USR2", "USR2"), ("TERM", "TERM")):
        cluster.signal_as_cgroups_do(sent)
        eventually(lambda heard=heard: all(f"heard SIG{heard}" in log() for log in logs))
    eventually(lambda: not cluster.jobs())
    laptop.run("for job in (plain, wrapped, launched): job.cancel()")
