"""Other Pythons, and nodes with GPUs."""

import shutil
import subprocess

import pytest

from ...agent.test_gpu_use import STAND_IN

# As much of a CUDA build of torch as a rank's start asks for.
TORCH = """
from types import SimpleNamespace as Some
__version__, device, pinned = "2.13", lambda *_: "cuda", []
backends = Some(cuda=Some(is_built=lambda: True))
cuda = Some(is_available=lambda: True, device_count=lambda: 2, _lazy_call=pinned.append)
default_generator, distributed = Some(seed=int), Some(is_available=bool)
autograd = Some(set_multithreading_enabled=bool)
"""


@pytest.mark.parametrize("each_python", ["3.10", "3.13"], indirect=True)
def test_a_post_mortem_and_an_exit_code(each_python):
    script = "import atexit, sys\natexit.register(print, 'bye')\nsys.exit(6 // int(sys.argv[1]))"
    (each_python.home / "s.py").write_text(script)
    cell = each_python.fail("%spmd_run s.py 0")
    assert (cell.text, "ZeroDivisionError" in cell.error) == ("[0] bye", True)
    debugger = each_python.start("%debug_rank 0")
    assert debugger.type("p sys.argv") == "['s.py', '0']"
    debugger.type("q")
    cell = each_python.fail("%spmd_run -m s 2")
    assert (cell.text, cell.error.endswith("exited with code 3.")) == ("[0] bye", True)


def test_gpus_that_are_in_use_and_then_an_older_hub(open_notebook, tmp_path):
    if not (compiler := shutil.which("cc")):
        pytest.skip("the stand-in for NVML needs a C compiler")
    (fakes := tmp_path / "fakes").mkdir()
    (fakes / "torch.py").write_text(TORCH)
    slow_start = STAND_IN.replace("(void) {", "(void) { usleep(200000);")
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", fakes / "libnvidia-ml.so.1"]
    subprocess.run(command, input=f"#include <unistd.h>\n{slow_start}", text=True, check=True)
    (tmp_path / "s.py").write_text(
        "import os, torch\n"
        "print(torch.pinned, *map(os.environ.get, ('CUDA_VISIBLE_DEVICES', 'ACCELERATE_USE_CPU')))"
    )
    notebook = open_notebook(env={"LD_LIBRARY_PATH": str(fakes), "CUDA_VISIBLE_DEVICES": None})
    allocate = f"%allocate host=local gpus=2 env.PYTHONPATH={fakes}"
    notebook.run(allocate)
    shown = notebook.run("%spmd_run s.py").text
    assert "The script shares its GPUs, and up to 6.0 GiB of each is in use." in shown
    assert "[0-1] [] 0,1 None" in shown
    assert "[0-1] [] 1 None" in notebook.run("%spmd_run CUDA_VISIBLE_DEVICES=1 s.py").text
