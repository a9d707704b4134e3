"""The SLURM cluster of tests/testbed."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import psutil

import jupyter_spmd

from .devices import PYTHON
from .waiting import is_alive

SCRIPT = Path(__file__).parents[1] / "testbed" / "cluster"

IS_MODERN = os.environ.get("SPMD_TEST_PROFILE") == "modern"
SLURMS_OWN = ("slurmstepd", "sleep")  # the second holds the extern step open
HIDE_TORCH = "import sys; sys.modules['torch'] = None"  # as a sitecustomize.py


def instance():
    """Each of pytest-xdist's workers has a cluster, as a test wants one to itself."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return int(os.environ.get("SPMD_TEST_INSTANCE", 0)) + 10 * worker


def why_unavailable():
    if not Path("/etc/debian_version").exists() or os.geteuid() != 0:
        return "the test cluster needs root on Debian"
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        return "the test cluster needs to create namespaces, which this container forbids"
    return None


class Cluster:
    HOME = "/home/spmd"  # `home` as the hosts see it

    def __init__(self):
        self._env = os.environ | {
            "SPMD_TEST_INSTANCE": str(instance()),
            "SPMD_TEST_SHARE": f"{sys.prefix}:{Path(PYTHON).parents[1]}",
        }
        status = subprocess.run([SCRIPT, "status"], env=self._env, capture_output=True)
        self._was_up = status.returncode == 0
        self.control("up")
        exports = (shlex.split(line)[1] for line in self.control("env").splitlines())
        settings = dict(export.removeprefix("SPMD_TEST_").split("=", 1) for export in exports)
        self.address = settings["HOST"]
        self.state = Path(settings["STATE"])
        self.ssh_config = Path(settings["SSH_CONFIG"])
        self.home = self.state / "home"
        self.options = f"host=testbed ssh_config={self.ssh_config}"

    def close(self):
        if not self._was_up:
            self.control("down")

    def control(self, *arguments):
        done = subprocess.run([SCRIPT, *arguments], env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def shell(self, script, host="login"):
        return self.control("exec", host, "bash", "-c", script)

    def start(self, host, *command):
        return subprocess.Popen(
            [SCRIPT, "exec", host, *command], env=self._env, start_new_session=True
        )

    def write(self, name, text):
        """Makes a file of the user's, which may be a script. Returns its path on the hosts."""
        self.shell(f'mkdir -p "$(dirname {shlex.quote(name)})"')
        (path := self.home / name).write_text(text)
        path.chmod(0o755)
        os.chown(path, self.home.stat().st_uid, self.home.stat().st_gid)
        return f"{self.HOME}/{name}"

    @cached_property
    def package(self):
        """A PYTHONPATH with the code under test, of which the hosts see nothing otherwise."""
        copy = self.home / "package" / "jupyter_spmd"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(Path(jupyter_spmd.__file__).parent, copy)
        return f"{self.HOME}/package"

    @cached_property
    def without_torch(self):
        """An option for ranks that need no torch, which then start in a fraction of the time."""
        hiding = self.write("no-torch/sitecustomize.py", HIDE_TORCH)
        return f"env.PYTHONPATH={Path(hiding).parent}"

    def as_root(self, host, script):
        """Runs in the host's own file system."""
        target = (self.state / f"{host}.pid").read_text().strip()
        command = ["nsenter", "--target", target, "--all", "--root", "--wd", "bash", "-c", script]
        subprocess.run(command, check=True)

    def signal_as_cgroups_do(self, name):
        """Under proctrack/cgroup, only slurmstepd's own children get anything but SIGKILL."""
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.parent().name() == "slurmstepd" and process.name() not in SLURMS_OWN:
                    process.send_signal(signal.Signals[f"SIG{name}"])

    def _processes(self):
        hosts = (psutil.Process(int(file.read_text())) for file in self.state.glob("*.pid"))
        return [process for host in hosts for process in host.children(recursive=True)]

    def jobs(self):
        return self.shell("squeue --noheader --format=%i").split()

    def secrets(self):
        homes = (self.home, *self.state.glob("box*/home"))
        return [file for home in homes for file in home.rglob("secrets.json*")]

    def user_processes(self):
        """Everything that the cluster's user runs, on any host."""
        uid, found = self.home.stat().st_uid, []
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.uids().real == uid and is_alive(process):
                    found.append(" ".join(process.cmdline()))
        return found

    def is_clean(self):
        return not (self.jobs() or self.secrets() or self.user_processes())
