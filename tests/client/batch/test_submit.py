"""Batch jobs that end within their first start."""

import json
import shutil

import pytest

from ...conftest import unavailable
from ...harness.command import jupyter_spmd
from ...harness.waiting import eventually
from ...schedulers.test_containers import BOX, HOOKS, PYXIS
from .projects import run_folder, write

REPORT = """
    import json, os, sys
    def report(**seen):
        seen |= {"argv": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ)}
        with open(f"{os.environ['SPMD_RUN_DIR']}/seen-{os.environ['RANK']}", "w") as file:
            json.dump(seen, file)
"""


def seen_by(cluster, notebook, job):
    files = sorted(run_folder(cluster, notebook, job).glob("seen-*"))
    return [json.loads(file.read_text()) for file in files]


def test_torchrun_runs_the_code_as_it_was_when_it_was_submitted(laptop, cluster):
    script = """
        import sys, torch, torch.distributed as dist
        from helper import report
        dist.init_process_group()
        dist.all_reduce(total := torch.tensor(dist.get_rank()))
        report(total=total.item(), settings=open(sys.argv[2]).read(), name=__name__)
        print("done")
    """
    files = {"train.py": script, "helper.py": REPORT, "conf/a.yaml": "lr: 1", "data/big": ""}
    write(laptop.home, files | {".gitignore": "data/", "weights.pt": "0" * 6 * 2**20})
    cluster.write("work/helper.py", "raise SystemExit('a stale copy')")
    laptop.run("token = 'hf_' + 'secret'")
    banner = laptop.run(
        "%%spmd_submit nodes=2 gpus=2 cwd=~/work sbatch=--hold env.TOKEN='{token}' env.MINE=r$RANK "
        "train.py --config conf/a.yaml $RANK '$RANK' \"a b; $(touch injected) `id` it's\"\n"
        "export FROM_SETUP=yes"
    ).text
    assert "is pending: 4 ranks on 2 nodes under torchrun" in banner
    assert "Left out: weights.pt (over 5.0 MiB)" in banner
    laptop.run("job = _")
    write(laptop.home, dict.fromkeys(files, "edited"))
    (laptop.home / "weights.pt").unlink()

    job, folder = laptop.value("job.job"), run_folder(cluster, laptop, "job")
    assert "hf_secret" not in cluster.shell(f"scontrol show job {job}; scontrol release {job}")
    eventually(lambda: sum(" rank " in line for line in cluster.user_processes()) >= 2)
    assert "hf_secret" not in "".join(cluster.user_processes())
    assert laptop.value("job.wait().state.value") == "completed"

    seen = seen_by(cluster, laptop, "job")
    assert len(seen) == 4
    for rank, saw in enumerate(seen):
        assert (saw["total"], saw["settings"], saw["name"]) == (6, "lr: 1", "__main__")
        assert saw["argv"][2:] == [str(rank), "$RANK", "a b; $(touch injected) `id` it's"]
        assert saw["cwd"] == "/home/spmd/work"
        wanted = {"TOKEN": "hf_secret", "MINE": f"r{rank}", "FROM_SETUP": "yes"}
        wanted |= {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_NODEID": str(rank // 2)}
        assert wanted.items() <= saw["env"].items()
        assert saw["env"]["TORCHELASTIC_RUN_ID"] == folder.name
        (folder / f"seen-{rank}").unlink()
    assert laptop.run("job.logs()").text.count("done") == 4
    assert not (folder / "code" / "data").exists()
    assert folder.stat().st_mode & 0o077 == 0
    assert not [f for f in folder.rglob("*") if f.is_file() and b"hf_secret" in f.read_bytes()]


def test_srun_gives_a_module_one_task_per_gpu(laptop, cluster):
    main = "from . import helper; import library; helper.report(library=library.WHICH)"
    files = {"pkg/__init__.py": "", "pkg/main.py": main, "pkg/helper.py": REPORT}
    write(laptop.home, files | {"src/library.py": "WHICH = 'frozen'"})
    cluster.write("work/pkg/__init__.py", "raise SystemExit('a stale copy')")
    cluster.write("work/src/library.py", "WHICH = 'stale'")
    line = "nodes=2 gpus=2 cpus=3 cwd=work env.PYTHONPATH=src -m pkg.main --id=$SLURM_PROCID"
    assert "Pass launcher=srun" in laptop.refuse(f"%spmd_submit {line}")
    laptop.run(f"job = %spmd_submit launcher=srun {line}\njob.wait()")
    seen = seen_by(cluster, laptop, "job")
    assert [saw["argv"] for saw in seen] == [[f"--id={rank}"] for rank in range(4)]
    names = ("LOCAL_RANK", "SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "MASTER_ADDR")
    assert [[saw["env"][name] for name in names] for saw in seen] == [
        [local, "4", "3", "node1"] for local in "0101"
    ]
    assert {saw["library"] for saw in seen} == {"frozen"}


def test_what_the_job_will_not_read_from_the_snapshot_is_named(laptop, cluster):
    files = {"nb/a.txt": "", "nb/p.json": "", "nb/r.json": "", "spmd.toml": "", "tools/t.py": ""}
    files |= {"words.txt": "new", "pkg/data/__init__.py": "", ".gitignore": "data/"}
    write(laptop.home / "project", files)
    cluster.write("other/words.txt", "old")
    shown = laptop.run("""
        %cd project/nb
        lr = 1
        def plan(lr):
            %spmd_submit dry_run cwd=other ../tools/t.py a.txt --p p.json --out r.json {lr} gpus=2
        try:
            plan(7)
        finally:
            %cd ~
    """).text
    for said in (
        "--out r.json 7 gpus=2",
        "the script gets gpus=2",
        "the snapshot's copy: nb/p.json\n",
        "the job reads a.txt from its working folder",
        "has other versions of words.txt,",
        "Left out: pkg/data/",
    ):
        assert said in shown
    shutil.rmtree(laptop.home / "project")
    write(laptop.home, {"empty.py": ""})
    laptop.run("job = %spmd_submit launcher=srun empty.py runs/$NOPE")
    assert "$NOPE is not set in the job" in laptop.refuse("job.wait()")


def test_a_failure_is_named_and_not_requeued(laptop, cluster):
    fails = "import os, signal; os.environ['RANK'] == '1' and 1 / 0; signal.pause()"
    write(laptop.home, {"fails.py": fails})
    laptop.run("""
        fails = %spmd_submit launcher=srun nodes=2 fails.py
        set_up = %spmd_submit setup="set -eu; module load nothing" fails.py
    """)
    message = laptop.refuse("fails.wait()")
    assert "failed. node2: rank 1 ended with status 1." in message
    assert "ZeroDivisionError" in message
    message = laptop.refuse("set_up.wait()")
    assert "The set-up failed with status 127" in message
    assert "module: command not found" in message
    assert laptop.value("fails.status().starts, set_up.status().starts") == (1, 1)


def test_code_that_only_the_cluster_has_is_frozen_there(laptop, cluster):
    script = (
        "import os, sys, words; beside = os.path.dirname(__file__) + '/data/set.bin'\n"
        "print(words.WORD, open(sys.argv[1]).read(), open(beside).read())"
    )
    files = {"there.py": script, "words.py": "WORD = 'old'", "my conf/a.toml": "old"}
    for name, text in (files | {"data/set.bin": "old"}).items():
        cluster.write(f"only/{name}", text)
    line = "%spmd_submit launcher=srun python='/usr/bin/python3' sbatch=--hold cwd=~/only"
    banner = laptop.run(f"""
        file = {line} there.py "my conf/a.toml"
        module = {line} -m there "my conf/a.toml"
        in_place = {line} setup="cd ../only" there.py "my conf/a.toml"
    """).text
    assert banner.count("3 files of code and settings in /home/spmd/only on testbed") == 2
    assert banner.count("No snapshot") == 1
    for name, text in {"words.py": "WORD = 'new'", "my conf/a.toml": "new"}.items():
        cluster.write(f"only/{name}", text)
    cluster.write("only/data/set.bin", "new")
    cluster.shell(f"scontrol release {','.join(cluster.jobs())}")
    printed = laptop.value("[job.wait() and job.logs(1) for job in (file, module, in_place)]")
    assert printed == ["old old new", "old old new", "new new new"]


def test_what_cannot_work_is_refused_and_leaves_nothing(laptop, cluster):
    write(laptop.home, {"t.py": ""})
    before = set(cluster.home.glob(".jupyter_spmd/runs/*"))
    for line, expected in {
        "host=local t.py": "Batch jobs need SLURM",
        "missing.py": "and no /home/spmd/missing.py on testbed",
        "partition=short time=1h t.py": "could never start (Partition",
        "partition=nowhere t.py": "Invalid partition name",
        "python='/usr/bin/python3' t.py": "has no torch",
        "requeue=-1 t.py": "requeue= takes a whole number",
        "warn=90 t.py": "a time with its unit",
        "lancher=srun t.py": "Did you mean launcher=?",
        "linger=1h t.py": "linger= is for %allocate",
        "sbatch=--signal=KILL t.py": "takes USR1, USR2 or TERM",
        "-m t.py": "takes a module's name",
        "t.py --lr 1 dry_run": "go before the script",
        "cwd=~/nope t.py": "~/nope cannot be entered",
        "t.py --out runs/$jupyter_spmd": "Write {jupyter_spmd} for the notebook's",
        "job.sh": "not a Python script",
    }.items():
        assert expected in laptop.refuse(f"%spmd_submit {line}"), line
    shown = laptop.run("%spmd_submit dry_run env.A=hidden torchrun --nproc-per-node=3 t.py -x").text
    assert "# Each task runs: torchrun --nnodes=1 --nproc-per-node=3 t.py -x" in shown
    assert "hidden" not in shown
    assert set(cluster.home.glob(".jupyter_spmd/runs/*")) == before
    eventually(lambda: not cluster.jobs())


def test_a_sweep_is_found_again_and_cancelled_at_once(laptop, cluster):
    saves = """
        import signal, subprocess, sys
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.run(["sleep", "1"])
            sys.exit("saved on SIGTERM")
        signal.signal(signal.SIGTERM, save)
        print("ready")
        signal.pause()
    """
    write(laptop.home, {"saves.py": saves})
    cluster.shell("rm -rf .jupyter_spmd/{snapshots,runs}")
    laptop.run("""
        shape = {"nodes": 2, "gpus": 4, "launcher": "srun"}
        jobs = [
            jupyter_spmd.submit("saves.py", ["--lr", lr], name=name, **shape)
            for name in ("first", "second") for lr in (0.1, 0.2)
        ]
    """)
    assert len(list(cluster.home.glob(".jupyter_spmd/snapshots/*"))) == 1
    ids, place = laptop.value("[job.job for job in jobs]"), f"--ssh-config={cluster.ssh_config}"
    log = run_folder(cluster, laptop, "jobs[0]") / "job.log"
    eventually(lambda: log.exists() and log.read_text().count("ready") == 8)
    listed = jupyter_spmd("list", "--host=testbed", place)[1].splitlines()
    assert [line.split()[0] for line in listed] == ids
    assert listed[3] == f"{ids[3]}  pending  8 ranks  name second, batch saves.py --lr 0.2"
    assert jupyter_spmd("cancel", "second", "--host=testbed", place) == (
        0,
        "".join(f"Job {job} on testbed was cancelled.\n" for job in ids[2:]),
    )
    assert sorted(cluster.jobs()) == sorted(ids[:2])

    laptop.restart()
    laptop.run("jupyter_spmd.cancel(jobs := jupyter_spmd.submitted('first'))")
    eventually(lambda: not (cluster.jobs() or cluster.secrets()))
    assert laptop.value("[job.status().state.value for job in jobs]") == ["cancelled"] * 2
    assert jupyter_spmd("output", ids[0], "--host=testbed", place)[1].count("saved on SIGTERM") == 8
    again = jupyter_spmd("cancel", ids[0], "--host=testbed", place)
    assert again == (0, f"Job {ids[0]} on testbed has already ended.\n")


@pytest.mark.slow
def test_in_a_container(laptop, cluster):
    if not shutil.which("bwrap"):
        unavailable("the container tests need bubblewrap")
    inside = "import shutil, helper; helper.report(slurm=shutil.which('scontrol')); exit(3)"
    write(laptop.home, {"inside.py": inside, "helper.py": REPORT})
    cluster.write("pyxis/srun", PYXIS)
    box = f"{BOX} --bind ~/.jupyter_spmd ~/.jupyter_spmd --unshare-pid --clearenv {HOOKS}"
    laptop.run(f"""
        wrapped = %spmd_submit nodes=2 env.WHO=$USER wrap="{box}" inside.py
        pyxis = %spmd_submit launcher=srun container=image setup="PATH=~/pyxis:$PATH" inside.py
    """)
    for job in ("wrapped", "pyxis"):
        assert " ended with status 3.\n" in laptop.refuse(f"{job}.wait()")
    saw = seen_by(cluster, laptop, "wrapped")[0]
    assert (saw["slurm"], saw["env"]["WHO"], saw["env"]["MASTER_ADDR"]) == (None, "spmd", "node1")
    assert seen_by(cluster, laptop, "pyxis")[0]["env"]["IMAGE"] == "image"


def test_the_options_of_the_last_allocation_carry_over(laptop, cluster):
    write(laptop.home, {"plain.py": "import helper; helper.report()", "helper.py": REPORT})
    laptop.run(f"%%allocate procs=2 name=mine {cluster.without_torch}\nexport FROM_SETUP=yes")
    laptop.run("%deallocate")
    banner = laptop.run("job = %spmd_submit launcher=srun setup=true plain.py\njob.wait()").text
    assert "As in %allocate: procs=2, env.PYTHONPATH, setup" in banner
    assert [saw["env"]["FROM_SETUP"] for saw in seen_by(cluster, laptop, "job")] == ["yes"] * 2
