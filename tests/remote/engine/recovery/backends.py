"""Which backends a test runs on. Without one of these marks, it runs on all."""

import pytest

GLOO = pytest.param("gloo")
NCCL = pytest.param("nccl", marks=pytest.mark.gpu)
BOUND = pytest.param("nccl-device_id", marks=[pytest.mark.gpu, pytest.mark.slow])

on_gloo = pytest.mark.parametrize("backend", [GLOO], indirect=True)
on_nccl = pytest.mark.parametrize("backend", [NCCL, BOUND], indirect=True)
# Binding the device changes how torch connects, so for tests of that it is not a slow case.
on_each_connection = pytest.mark.parametrize(
    "backend", [NCCL, pytest.param(*BOUND.values, marks=pytest.mark.gpu)], indirect=True
)
