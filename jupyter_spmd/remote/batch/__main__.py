"""Run as `python BUNDLE/jupyter_spmd/remote/batch ROLE ARGS`. An old Python has to parse this."""

import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec

UNFIT = 78  # as in bootstrap.py


def problem(launcher: str) -> str:
    if sys.version_info < (3, 10):  # noqa: UP036
        found = "{}.{}".format(*sys.version_info)
        return f"{sys.executable} is Python {found}, and 3.10 or newer is needed. Pass python=..."
    if launcher == "torchrun" and not find_spec("torch"):
        return (
            f"{sys.executable} has no torch, and so no torchrun. Pass python=..., or "
            "launcher=srun for a script that needs no torch."
        )
    return ""


def main(role: str, *arguments: str) -> None:
    # SLURM's --signal reaches every process of a job, and a container may have reset these.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    entry = os.path.abspath(os.path.dirname(__file__))
    sys.path[0] = entry.rsplit("/", 3)[0]
    if role != "check":
        import_module("jupyter_spmd.remote.batch." + role).main(*arguments)
        return
    unfit = problem(*arguments)
    if unfit:
        print(unfit)
        sys.exit(UNFIT)


if __name__ == "__main__":
    main(*sys.argv[1:])
