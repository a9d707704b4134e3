"""Ranks on hosts that have sshd, no SLURM and no shared folder."""

import re
import shlex
import subprocess
import sys
import urllib.request

import pytest

from ..harness.cluster import HIDE_TORCH
from ..harness.waiting import eventually


@pytest.fixture
def boxes(tidy, cluster):
    """Options for either box. Its ranks need no torch with `env.PYTHONPATH=~/no-torch`."""
    hide = f"mkdir -p no-torch; echo {shlex.quote(HIDE_TORCH)} >no-torch/sitecustomize.py"
    for box in ("box1", "box2"):
        cluster.shell(hide, box)
    return f"ssh_config={cluster.ssh_config}"


def command(cluster, notebook, *words):
    place = ["--host=box1", f"--ssh-config={cluster.ssh_config}"]
    line = [sys.executable, "-c", "import jupyter_spmd.cli as c; exit(c.main())", *words, *place]
    return subprocess.check_output(line, text=True, cwd=notebook.home)


def test_two_hosts_do_all_that_a_job_does(boxes, notebook, cluster):
    line = f"%%allocate hosts=box1,box2 gpus=2 {boxes}\nsleep 999 &\nexport FROM_SETUP=$HOSTNAME"
    assert "box1,box2: 4 ranks directly on the hosts, without SLURM" in notebook.run(line).text
    notebook.run("""
        %%spmd setup
        import os, subprocess, torch, torch.distributed as dist
        dist.init_process_group()
        x = torch.ones(1)
    """)
    assert notebook.by_rank("os.environ['FROM_SETUP'], 'SLURM_PROCID' in os.environ") == [
        (box, False) for box in ("box1", "box1", "box2", "box2")
    ]
    assert "ZeroDivisionError" in notebook.fail("%spmd 1 / (rank - 3); dist.barrier()").error

    notebook.restart()
    assert "Re-attached" in notebook.run(line).text
    assert re.match(r"\d+  running  4 ranks", command(cluster, notebook, "list"))
    notebook.run("%spmd dist.all_reduce(x)")

    (notebook.home / "src").mkdir()
    (notebook.home / "src" / "data.txt").write_text("synced")
    notebook.run("%spmd_sync src\nbig = bytes(2**23)\n%spmd_push big")
    assert notebook.by_rank("open('src/data.txt').read(), len(big)") == [("synced", 2**23)] * 4
    notebook.run("%spmd ranks=3 _ = open('result', 'w').write('three')\n%spmd_fetch result rank=3")
    assert (notebook.home / "result").read_text() == "three"
    notebook.run("""
        %%spmd ranks=2
        import http.server, threading
        server = http.server.HTTPServer(("127.0.0.1", 8123), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        subprocess.run("setsid sleep 999 &", shell=True);
    """)
    url = notebook.value("jupyter_spmd.current().forward(8123, rank=2, quiet=True)")
    assert urllib.request.urlopen(f"{url.rstrip('/')}/result").read() == b"three"

    assert "memory" in notebook.run("%spmd_keep x").text
    notebook.fail("%spmd ranks=3 os.kill(os.getpid(), 9)")
    assert "Rank 3 is back" in notebook.run("%spmd_resume").text
    assert notebook.by_rank("x.item()") == [4.0] * 4
    assert notebook.run("%deallocate").text == "The allocation on box1,box2 was released."


def test_one_host_that_allows_no_forwarding_and_its_linger(boxes, open_notebook, cluster):
    notebook = open_notebook()
    line = f"%allocate host=box2 procs=2 {boxes} env.PYTHONPATH=~/no-torch linger=0s"
    banner = notebook.run(line).text
    assert "box2: 2 ranks directly on the host, without SLURM" in banner
    assert "through a shell" in banner
    assert notebook.by_rank("__import__('os').environ['MASTER_ADDR']") == ["127.0.0.1"] * 2
    notebook.kill()
    eventually(cluster.is_clean)


def test_a_cancel_or_a_failed_start_leaves_nothing(boxes, notebook, cluster):
    line = f"%%allocate hosts=box1,box2 {boxes} env.PYTHONPATH=~/no-torch\n"
    refusal = notebook.refuse(f"{line}test $HOSTNAME = box1")
    assert "The start on box2 failed during set-up" in refusal
    eventually(cluster.is_clean)
    cell = notebook.start(f"{line}sleep 999")
    cell.until(lambda cell: "waiting for set-up" in cell.text)
    notebook.interrupt()
    assert "was cancelled" in cell.finish().error
    eventually(cluster.is_clean)

    notebook.run(f"{line}true")
    notebook.run("%spmd wait=false while True: pass")
    job = notebook.value("jupyter_spmd.current().job")
    assert "was cancelled" in command(cluster, notebook, "cancel", job)
    eventually(lambda: all(each.startswith("sshd") for each in cluster.user_processes()))
    assert not cluster.secrets()
    eventually(lambda: "has ended" in notebook.start("%spmd_status").finish().error)


def test_no_machine_gets_ranks_by_accident(boxes, notebook, cluster):
    for options, reason in {
        "host=box1 gpus=8": "has no sbatch, and 2 GPUs where this needs 8",
        "host=box1 partition=gpu": "has no sbatch, which partition= is for",
        "hosts=box1,testbed": "testbed looks like a part of a cluster, as it has sbatch",
    }.items():
        refusal = notebook.refuse(f"%allocate {options} {boxes}")
        assert reason in refusal
        assert "scheduler=none" in refusal
    assert "hosts=a,b" in notebook.refuse(f"%allocate host=box1 nodes=2 {boxes}")
    assert "Leave out nodes=" in notebook.refuse(f"%allocate hosts=box1,box2 nodes=3 {boxes}")
    assert "Batch jobs need SLURM" in notebook.refuse(f"%spmd_submit host=box1 {boxes} -m this")

    cluster.shell(
        "echo PATH=~/bin >.bash_profile; mkdir bin; cp -s /usr/bin/* bin; rm bin/s{batch,run}"
    )
    try:  # a login node whose SLURM is a module that was not loaded
        refusal = notebook.refuse(f"%allocate {cluster.options}")
    finally:
        cluster.shell("/usr/bin/rm -r .bash_profile bin")
    assert "as it has /etc/slurm/slurm.conf" in refusal

    line = f"%allocate {cluster.options} {cluster.without_torch} scheduler=none"
    assert "1 rank directly on the host" in notebook.run(line).text
    assert notebook.by_rank("__import__('socket').gethostname()") == ["login"]
    assert cluster.jobs() == []
