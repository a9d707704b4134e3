"""wrap= with bubblewrap, and container= with a stand-in for pyxis that is built on it."""

import os
import shlex
import shutil
import sys

import pytest

from ..conftest import unavailable

SEEN = [
    "/sys",
    "/usr/lib",
    "/usr/lib64",
    "/usr/bin/sh",
    "/usr/bin/sed",
    "/etc/hosts",
    "/etc/passwd",
]
SEEN += ["/etc/ld.so.cache", sys.prefix, os.path.realpath(sys.executable), "/usr/bin/python3"]
SEEN += [sys.base_prefix] * (sys.base_prefix != "/usr")
# No home folder, no SLURM, and of the system's programs only sh, sed and Python.
BOX = " ".join(
    [
        "bwrap --dev /dev --proc /proc --tmpfs /tmp",
        *(f"--symlink usr/{top} /{top}" for top in ("bin", "lib", "lib64")),
        *(shlex.join(["--ro-bind-try", path, path]) for path in SEEN),
    ]
)
HOOKS = "--setenv RANK 9 --setenv NODE_RANK 9 --setenv MASTER_ADDR wrong --setenv MASTER_PORT 1"

# It takes pyxis's flags, and runs the task in the box with the mounts that they name.
PYXIS = f"""#!/bin/bash
while [[ $1 == -* ]]; do
    case $1 in
        --container-image=*) inside+=(--setenv IMAGE "${{1#*=}}") ;;
        --container-mounts=*) IFS=, read -ra mounts <<<"${{1#*=}}" ;;
        *) flags+=("$1") ;;
    esac
    shift
done
for mount in "${{mounts[@]}}"; do
    IFS=: read -r from to how <<<"$mount"
    inside+=("--${{how:+$how-}}bind" "$from" "$to")
done
exec /usr/bin/srun "${{flags[@]}}" {BOX} --setenv PATH {sys.prefix}/bin:/usr/bin --chdir / \
    "${{inside[@]}}" "$@"
"""


@pytest.fixture
def notebook(tidy, open_notebook):
    if not shutil.which("bwrap"):
        unavailable("the container tests need bubblewrap")
    notebook = open_notebook()
    notebook.run(f"box = {BOX!r}")
    return notebook


def test_ranks_in_a_wrap_that_hides_the_host(notebook, cluster):
    cluster.write("project/here", "")
    outside = cluster.write("outside", "")
    binds = "--bind ~/.jupyter_spmd ~/.jupyter_spmd --bind ~/project '/my work'"
    notebook.run(
        f"%allocate {cluster.options} nodes=2 procs=2 cwd='/my work' env.WHO=$USER "
        f'wrap="{{box}} --unshare-pid --clearenv {HOOKS} {binds}"'
    )
    cluster.shell(f"scancel --signal=USR1 {cluster.jobs()[0]}")  # bwrap has to survive it too
    notebook.run("""
        %%spmd
        import os, shutil, torch, torch.distributed as dist
        dist.init_process_group()
        dist.all_reduce(total := torch.tensor(dist.get_rank()))
    """)
    seen = notebook.by_rank("total.item(), os.environ['NODE_RANK'], os.environ['WHO']")
    assert seen == [(6, node, "spmd") for node in "0011"]
    seen = notebook.by_rank(f"os.listdir(), os.path.exists('{outside}'), shutil.which('scontrol')")
    assert seen == [(["here"], False, None)] * 4


@pytest.mark.slow
def test_what_is_missing_inside_is_named(notebook, cluster):
    state = "--bind ~/.jupyter_spmd ~/.jupyter_spmd"
    hidden = "node1: the state folder /home/spmd/.jupyter_spmd cannot be read and written inside"
    for options, expected in {
        'wrap="{box}"': hidden,
        f'wrap="{{box}} {state.replace("--", "--ro-")}"': hidden,
        f'wrap="{{box}} {state}" cwd=/etc/slurm': "/etc/slurm is not there inside",
        f'wrap="{{box}} {state}" python=/usr/bin/perl': "there is no Python at /usr/bin/perl",
        'wrap="apptainer exec x.sif"': "there is no command apptainer",
        'wrap="bwrap --bind /nowhere /x"': "bwrap ended with status 1",
        "container=image": "They need the pyxis plugin",
        "mounts=/data": "mounts= goes with container=",
    }.items():
        assert expected in notebook.refuse(f"%allocate {cluster.options} {options}"), options
    assert "On this machine" in notebook.refuse("%allocate host=local container=image")


def test_a_container_gets_the_folders_that_it_needs(notebook, cluster):
    cluster.write("pyxis/srun", PYXIS)
    cluster.write("project/here", "")
    cluster.write("data/set", "")
    banner = notebook.run(
        f"%%allocate {cluster.options} nodes=2 cwd=~/project {cluster.without_torch} "
        "container=nvcr.io#nvidia/pytorch:25.01 mounts=~/data:/data:ro,~/no-torch\n"
        "PATH=~/pyxis:$PATH"
    ).text
    assert f"{sys.prefix}/bin/python3 " in banner
    notebook.run("%spmd import os")
    seen = notebook.by_rank("os.environ['IMAGE'], os.listdir(), os.listdir('/data')")
    assert seen == [("nvcr.io#nvidia/pytorch:25.01", ["here"], ["set"])] * 2
    assert notebook.by_rank("len(os.listdir('../.jupyter_spmd/allocations'))") == [1, 1]


@pytest.mark.slow
def test_a_prefix_works_on_this_machine_too(open_notebook, python_without):
    notebook = open_notebook()
    python = python_without("torch")
    notebook.run(f"%allocate host=local nodes=2 python={python} wrap=\"env 'A=a b' nice -n 3\"")
    notebook.run("%spmd import os")
    niceness = notebook.value("__import__('os').nice(0)") + 3
    assert notebook.by_rank("os.environ['A'], os.nice(0)") == [("a b", niceness)] * 2
