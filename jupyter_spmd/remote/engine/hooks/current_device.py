"""Making a rank's GPU the current one, at the user's first use of CUDA."""

from __future__ import annotations

import ctypes
import os
import threading

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_kept: list[object] = []  # Python holds no reference to a pending call


def pin_when_used(gpu: int) -> None:
    """`set_device` makes a CUDA context at once, and an idle rank should hold none."""
    import torch

    visible = os.environ.get(_VISIBLE)

    def pin_main_thread(_: object) -> int:
        torch.cuda.set_device(gpu)
        return 0

    def pin() -> None:
        if os.environ.get(_VISIBLE) != visible:  # the user has numbered the GPUs anew
            return
        torch.cuda.set_device(gpu)
        if threading.current_thread() is not threading.main_thread():
            # The current device belongs to a thread. The main one runs this before its next line.
            _kept.append(call := ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(pin_main_thread))
            ctypes.pythonapi.Py_AddPendingCall(call, None)

    torch.cuda._lazy_call(pin)
