"""The SLURM cluster of tests/testbed."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import psutil

import jupyter_spmd

from .waiting import is_alive

SCRIPT = Path(__file__).parents[1] / "testbed" / "cluster"


def why_unavailable():
    if not Path("/etc/debian_version").exists() or os.geteuid() != 0:
        return "the test cluster needs root on Debian"
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        return "the test cluster needs to create namespaces, which this container forbids"
    return None


class Cluster:
    HOME = "/home/spmd"  # `home` as the hosts see it

    def __init__(self):
        self._was_up = subprocess.run([SCRIPT, "status"], capture_output=True).returncode == 0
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
        env = os.environ | {"SPMD_TEST_SHARE": sys.prefix}
        done = subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def shell(self, script, host="login"):
        return self.control("exec", host, "bash", "-c", script)

    def start(self, host, *command):
        return subprocess.Popen([SCRIPT, "exec", host, *command], start_new_session=True)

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
        hiding = self.write("no-torch/sitecustomize.py", "import sys; sys.modules['torch'] = None")
        return f"env.PYTHONPATH={Path(hiding).parent}"

    def as_root(self, host, script):
        """Runs in the host's own file system."""
        target = (self.state / f"{host}.pid").read_text().strip()
        command = ["nsenter", "--target", target, "--all", "--root", "--wd", "bash", "-c", script]
        subprocess.run(command, check=True)

    def jobs(self):
        return self.shell("squeue --noheader --format=%i").split()

    def secrets(self):
        return list(self.home.rglob("secrets.json*"))

    def user_processes(self):
        """Everything that the cluster's user runs, on any host."""
        uid, found = self.home.stat().st_uid, []
        for pid_file in self.state.glob("*.pid"):
            for process in psutil.Process(int(pid_file.read_text())).children(recursive=True):
                try:
                    if process.uids().real == uid and is_alive(process):
                        found.append(" ".join(process.cmdline()))
                except psutil.NoSuchProcess:
                    pass
        return found

    def is_clean(self):
        return not (self.jobs() or self.secrets() or self.user_processes())
