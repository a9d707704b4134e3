"""The state of a rank's random number generators, in Python's own types."""

from __future__ import annotations

import importlib
import random
import sys
from typing import Any

import torch


def get() -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": bytes(torch.get_rng_state().tolist())}
    if torch.cuda.is_initialized():
        state["cuda"] = bytes(torch.cuda.get_rng_state().tolist())
    if numpy := sys.modules.get("numpy.random"):
        kind, words, *rest = numpy.get_state()
        state["numpy"] = (kind, words.tolist(), *rest)
    return state


def put(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(_tensor(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(_tensor(state["cuda"]))
    if "numpy" in state:
        importlib.import_module("numpy.random").set_state(state["numpy"])


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
