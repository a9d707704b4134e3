"""Environments for the ranks, each with one release of torch and the simulated GPU built for it.

    python -m tests.simgpu.environments RELEASE [PACKAGE...]    makes one, unless it is there
    python -m tests.simgpu.environments --remove RELEASE

Each takes 6 GB, so they are kept outside the checkout, where all clones share them.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("SPMD_TEST_CACHE") or Path.home() / ".cache" / "jupyter_spmd")
NEWEST = re.search(r"(?m)^torch==(.*)", (HERE.parent / "requirements-torch.txt").read_text())[1]

# torch's wheels bring CUDA's libraries, but not all of its headers.
_HEADERS = {
    "12": ["nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12"],
    "13": ["nvidia-cuda-crt==13.*", "nvidia-cuda-cccl==13.*"],
}
_IMPORTED_BY_RANKS = (
    "import ipykernel, IPython, torch._dynamo, torch.distributed.checkpoint, "
    "torch.distributed.fsdp, torch.distributed.pipelining, torch.distributed.tensor.parallel; "
    "print(torch.version.cuda.partition('.')[0])"
)


class Environment:
    def __init__(self, release):
        self.release = NEWEST if release == "newest" else release
        self.folder = CACHE / f"torch-{self.release}"
        self.python = self.folder / "bin" / "python"
        self._libraries = self.folder / "simgpu"

    @property
    def variables(self):
        """What makes a process of this Python see simulated GPUs."""
        driver = self._libraries / "libcuda.so.1"
        return {"LD_PRELOAD": str(driver), "LD_LIBRARY_PATH": str(self._libraries)}

    def make(self, packages=()):
        wanted = [f"torch==={self.release}", "numpy", "ipykernel", *packages]
        stamp = self.folder / "installed"
        if not set(wanted) <= set(stamp.read_text().split() if stamp.exists() else ()):
            if not self.python.exists():
                subprocess.run([sys.executable, "-m", "venv", self.folder], check=True)
            self._install(wanted)
            # Compiling all of torch would take a minute, so Python keeps just what ranks import.
            env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
            cuda = subprocess.check_output([self.python, "-c", _IMPORTED_BY_RANKS], env=env)
            self._install(_HEADERS[cuda.decode().strip()])
            stamp.write_text("\n".join(wanted))
        self._build()

    def _install(self, packages):
        options = ["--quiet", "--no-compile", "--no-cache-dir"]
        subprocess.run([self.python, "-m", "pip", "install", *options, *packages], check=True)

    def _build(self):
        (site,) = self.folder.glob("lib/python3.*/site-packages")
        torch = site / "torch"
        linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
        headers = [f"-I{folder}" for folder in sorted(site.glob("nvidia/*/include"))]
        self._libraries.mkdir(exist_ok=True)
        for library, sources, flags in (
            ("libcuda.so.1", ["runtime", "untyped", "nccl"], ["-Wl,-soname,libcuda.so.1"]),
            ("libnvidia-ml.so.1", ["nvml"], []),
            ("kernels.so", ["kernels"], [f"-I{torch}/include", *linked]),
        ):
            self._compile(library, [HERE / f"{name}.cpp" for name in sources], headers + flags)

    def _compile(self, library, sources, flags):
        # By content, since every fresh clone has newer files.
        text = b"".join(path.read_bytes() for path in [*sources, HERE / "simgpu.h"])
        stamp, digest = self._libraries / f"{library}.sha256", hashlib.sha256(text).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            common = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-pthread"]
            command = ["g++", *common, *sources, *flags, "-o", self._libraries / library]
            subprocess.run(command, check=True)
            stamp.write_text(digest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="such as 2.14.1, or `newest`")
    parser.add_argument("packages", nargs="*", help="to install as well")
    parser.add_argument("--remove", action="store_true")
    arguments = parser.parse_args()
    environment = Environment(arguments.release)
    if arguments.remove:
        shutil.rmtree(environment.folder)
    else:
        environment.make(arguments.packages)


if __name__ == "__main__":
    main()
