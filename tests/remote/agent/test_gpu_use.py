"""Reading NVML. A small library stands in for the driver's, which needs a GPU."""

import shutil
import subprocess

import pytest

from jupyter_spmd.remote.agent import nvml

from ...harness.waiting import eventually

STAND_IN = """
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
    *device = index;
    return index < 2 ? 0 : 2;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *device) {
    *device = 7;
    return strcmp(uuid, "MIG-a") ? 6 : 0;
}
int nvmlDeviceGetUtilizationRates(long device, unsigned *rates) {
    rates[0] = 90 + device, rates[1] = 1;
    return device == 7 ? 3 : 0;
}
int nvmlDeviceGetMemoryInfo(long device, unsigned long long *memory) {
    memory[0] = 80ULL << 30, memory[1] = 1, memory[2] = (device + 5ULL) << 30;
    return 0;
}
"""


def test_gpus_by_index_and_by_uuid(tmp_path, monkeypatch):
    if not (compiler := shutil.which("cc")):
        pytest.skip("the stand-in needs a C compiler")
    library = str(tmp_path / "nvml.so")
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    monkeypatch.setattr(nvml, "_LIBRARY", library)
    meter, gpus = nvml.GpuMeter(), {"1", "5", "MIG-a", "GPU-b"}
    eventually(lambda: meter.read(gpus))
    assert meter.read(gpus) == {
        "1": (91, 6 * 2**30),
        "5": (None, None),
        "MIG-a": (None, 12 * 2**30),
        "GPU-b": (None, None),
    }
