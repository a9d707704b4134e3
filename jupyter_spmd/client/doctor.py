"""`jupyter spmd doctor`: trying each thing that `%allocate` needs, without submitting a job."""

from __future__ import annotations

import contextlib
import enum
import re
import shlex
import socket
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from jupyter_core.paths import jupyter_path

from ..jobs.job import plan_job
from ..jobs.site import Site, open_site
from ..options import values
from ..options.request import Request
from ..protocol.errors import SpmdError
from ..protocol.expansion import shell_word
from ..schedulers.job_script.allocation import (
    Plan,
    choose_python,
    sbatch_command,
    setup,
    working_folder,
)
from ..schedulers.job_script.node import is_contained
from ..schedulers.slurm.sbatch import CLEAN_ENVIRONMENT
from ..transport.base import TransportError
from ..transport.remote_files import write_files
from .ui.user_interface import UserInterface

_OLDEST_SLURM = (20, 11)  # the first with `srun --overlap`
_NODE_LOCAL = ("/tmp/", "/var/tmp/", "/dev/shm/", "/run/")
_FRONT_END_PARTS = {"anywidget": "anywidget", "@jupyter-widgets/jupyterlab-manager": "ipywidgets"}
# Any Python has to be able to run this. It imports nothing large.
_DESCRIBE_PYTHON = """
import sys
torch = missing = ""
if sys.version_info >= (3, 10):
    from importlib import metadata, util
    missing = "" if all(map(util.find_spec, ("ipykernel", "IPython", "zmq"))) else "ipykernel"
    torch = next((each.version for each in metadata.distributions(name="torch")), "")
print("spmd-python|%d.%d|%s|%s|%s" % (sys.version_info[:2] + (missing, torch, sys.executable)))
"""


class Verdict(enum.Enum):
    OK = "ok"
    NOTE = "note"  # it works, in a lesser way
    FAILED = "FAILED"


class Finding(NamedTuple):
    subject: str
    verdict: Verdict
    text: str

    def __str__(self) -> str:
        lead = f"{self.verdict.value:<6}  {self.subject:<12}  "
        return lead + self.text.replace("\n", "\n" + " " * len(lead))


_Outcome = tuple[Verdict, str]  # a check that fails raises SpmdError, whose message has the fix


def examine(request: Request) -> Iterator[Finding]:
    try:
        site = open_site(request, UserInterface())
    except SpmdError as error:
        at_home = not request.host or request.host.lower() == "local"
        yield Finding("SLURM" if at_home else "Login", Verdict.FAILED, str(error))
    else:
        with contextlib.closing(site):
            yield from _examine_site(site, request)
    yield _finding("Widget", _widget)


def _examine_site(site: Site, request: Request) -> Iterator[Finding]:
    over_ssh = bool(request.host) and not site.local
    how = f"{site.name}, with {request.ssh}" if over_ssh else "none is needed on this machine"
    yield Finding("Login", Verdict.OK, how)
    try:
        plan = plan_job(site, replace(request, job=None), "doctor")[1]
    except SpmdError as error:
        yield Finding("SLURM", Verdict.FAILED, str(error))
        plan = plan_job(
            site,
            replace(request, job=None, scheduler="none", nodes=1, container=None, mounts=()),
            "doctor",
        )[1]
    else:
        yield _finding("SLURM", lambda: _slurm(site, plan))
    yield _finding("State folder", lambda: _state_folder(site))
    yield _finding("Python", lambda: _python(site, plan))
    if over_ssh:
        yield _finding("Forwarding", lambda: _forwarding(site))


def _finding(subject: str, check: Callable[[], _Outcome]) -> Finding:
    try:
        return Finding(subject, *check())
    except SpmdError as error:
        return Finding(subject, Verdict.FAILED, str(error))


def _slurm(site: Site, plan: Plan) -> _Outcome:
    if site.local:
        return Verdict.NOTE, "not in use, so ranks run on this machine. For a cluster, give HOST."
    if not plan.has_slurm:
        return Verdict.NOTE, f"not in use, so ranks run directly on {site.name}"
    version = site.shell.run("sbatch --version")
    if version.status == 127:
        raise SpmdError(
            f"{site.name} has no sbatch in a login shell. Use a login node of the cluster, or "
            "load SLURM's module in ~/.bash_profile there."
        )
    number = re.search(r"([0-9]+)\.([0-9]+)\S*", version.output)
    if number and (int(number[1]), int(number[2])) < _OLDEST_SLURM:
        raise SpmdError(f"SLURM {number[0]} is too old: ask the site for 20.11 or later.")
    sbatch, *flags, _ = sbatch_command(plan)
    trial = shlex.join([sbatch, "--test-only", *flags, "--wrap=true"])
    if (answer := site.shell.run(CLEAN_ENVIRONMENT + trial)).status:
        partitions = site.shell.run("timeout 10 sinfo --noheader --format=%R 2>/dev/null").output
        raise SpmdError(
            f"it would refuse the job:\n{answer.output.strip()}\n"
            + (
                "Set partition, account and whatever else the site requires in spmd.toml. "
                f"The partitions are: {', '.join(partitions.split())}."
                if partitions.strip()
                else "Its controller does not answer. Try again later, or ask the site."
            )
        )
    _check_time(site, plan.request)
    return Verdict.OK, f"{number[0] if number else 'it'} would accept the job"


def _check_time(site: Site, request: Request) -> None:
    """SLURM accepts too long a job, and leaves it pending. A QOS may lift the limit."""
    if request.qos or not (request.time or "")[:1].isdigit():
        return
    listing = site.shell.run("timeout 10 sinfo --noheader --format='spmd|%P|%l'").output
    wanted = (request.partition or "").split(",")
    limits = [
        limit
        for name, limit in re.findall(r"^spmd\|(.*)\|(\S+)", listing, re.MULTILINE)
        if (name.rstrip("*") in wanted if request.partition else name.endswith("*"))
    ]
    asked = values.seconds(str(request.time))
    if limits and all(each[0].isdigit() and values.seconds(each) < asked for each in limits):
        raise SpmdError(
            f"the job would wait for ever, as the partition allows {limits[0]}. "
            "Set less time, or another partition."
        )


def _state_folder(site: Site) -> _Outcome:
    probe = f"{site.state_dir}/doctor"
    write_files(site.shell, site.state_dir, {"doctor": "writable"})
    site.shell.run(f"rm -f {shlex.quote(probe)}")
    if site.has_slurm and f"{site.state_dir}/".startswith(_NODE_LOCAL):
        raise SpmdError(
            f"each node is likely to have its own {site.state_dir}. "
            "Set state_dir to a folder that all of them share."
        )
    return Verdict.OK, site.state_dir


def _python(site: Site, plan: Plan) -> _Outcome:
    request = plan.request
    if is_contained(request):
        if request.wrap:
            runner = shell_word(request.wrap[0])
            missing = (
                f'spmd_fail "There is no command "{runner}". Correct wrap, or load it in setup."'
            )
            _as_the_job_would(site, plan, f"command -v {runner} >/dev/null || {missing}")
        return Verdict.NOTE, "not checked, as it is in a container. It needs ipykernel."
    describe = f'{choose_python(plan)}\n"$python" -c {shlex.quote(_DESCRIBE_PYTHON)}'
    output = _as_the_job_would(site, plan, describe)
    if not (found := re.search(r"^spmd-python\|(.*)", output, re.MULTILINE)):
        said = "\n".join(output.strip().splitlines()[-5:])
        raise SpmdError(
            f"it does not run on {site.name}:\n{said}\n"
            "Set python to an interpreter there, or setup to the lines that load one."
        )
    version, missing, torch, path = found[1].split("|", 3)
    if tuple(map(int, version.split("."))) < (3, 10):
        raise SpmdError(f"{path} is {version}. Set python to one that is 3.10 or newer.")
    if missing:
        raise SpmdError(
            f"{path} has no ipykernel. Run `{shlex.quote(path)} -m pip install ipykernel` there, "
            "or set python to another."
        )
    if not torch:
        return Verdict.NOTE, f"{path} ({version}) has no torch. Install it there, if you use it."
    return Verdict.OK, f"{path} ({version}, torch {torch})"


def _as_the_job_would(site: Site, plan: Plan, command: str) -> str:
    """In its folder and after its set-up, which has to run from a file to tell its own lines."""
    helpers = 'spmd_stage() { :; }; spmd_fail() { echo "spmd-failed|$1"; exit; }'
    script = "\n".join([helpers, working_folder(plan), setup(plan), command])
    output = site.shell.run(f". <(printf %s {shlex.quote(script)})").output
    before, failed, problem = output.partition("spmd-failed|")
    if failed:
        said = "".join(f"{line}\n" for line in before.strip().splitlines()[-5:])
        elsewhere = "\nThis was tried on the login node; nodes may differ." * plan.has_slurm
        raise SpmdError(f"{said}{problem.strip()}{elsewhere}")
    return output


def _forwarding(site: Site) -> _Outcome:
    """To the login node's own sshd, the one port that is known to listen."""
    words = site.shell.run('printf %s "$SSH_CONNECTION"').output.split()
    if len(words) != 4:
        return Verdict.NOTE, "not known. If it is forbidden, traffic goes through srun."
    try:
        socket.create_connection(site.shell.transport.route(words[2], int(words[3]))).close()
    except TransportError:
        return Verdict.NOTE, "forbidden, so traffic goes through srun. That works, more slowly."
    return Verdict.OK, "allowed"


def _widget() -> _Outcome:
    if absent := [name for name in _FRONT_END_PARTS.values() if not find_spec(name)]:
        raise SpmdError(f"Run `pip install {' '.join(absent)}` in the kernel's environment.")

    def is_installed(extension: str) -> bool:
        return any(Path(folder, extension).is_dir() for folder in jupyter_path("labextensions"))

    if absent := [name for part, name in _FRONT_END_PARTS.items() if not is_installed(part)]:
        raise SpmdError(
            f"Jupyter lacks the browser's half. Run `pip install --force-reinstall "
            f"{' '.join(absent)}` in the environment that Jupyter runs from, and restart it."
        )
    if not is_installed("jupyter-spmd"):
        return Verdict.NOTE, (
            "installed, but not the status bar and side panel. For those, install jupyter_spmd "
            "again with Node.js on PATH, in the environment that Jupyter runs from."
        )
    return Verdict.OK, "installed, with the JupyterLab extension"
