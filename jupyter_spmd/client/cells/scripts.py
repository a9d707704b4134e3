"""A script as a task, and getting fresh ranks for it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import PurePath

from ...protocol import messages
from ...protocol.errors import Interrupted, SpmdError
from ...protocol.work import Script
from ..connection.requests import HubConnection

_MOMENT_S = 1.0
_NOT_PYTHON = {
    ".ipynb": "Run its cells with %%spmd, or convert it with `jupyter nbconvert --to script`.",
    **dict.fromkeys((".sh", ".sbatch", ".slurm"), "Paste its torchrun line after %spmd_run."),
}
_STARTING = "Starting the script's ranks. The first run imports torch, and later ones reuse that."


def describe(script: str | os.PathLike[str], args: Sequence[object], module: bool) -> Script:
    if isinstance(args, str):
        raise SpmdError('args is a list of words, such as ["--lr", 0.1], and not one string.')
    target = script.as_posix() if isinstance(script, PurePath) else os.fspath(script)
    if module and not all(part.replace("-", "_").isidentifier() for part in target.split(".")):
        raise SpmdError(f"{target[:80]!r} is not a module's name. For a file, leave out -m.")
    if not module and (advice := _NOT_PYTHON.get(PurePath(target).suffix.lower())):
        raise SpmdError(f"{target[-80:]} is not a Python script. {advice}")
    if not target:
        raise SpmdError("The script's name is empty.")
    return Script(target, tuple(map(str, args)), module)


def stage(connection: HubConnection, request: messages.StageScript, quiet: bool) -> None:
    try:
        with connection.exchange() as exchange:
            exchange.send(request)
            while not exchange.wait(_MOMENT_S):  # the hub gives up by itself, and says why
                if not quiet:
                    connection.ui.frontend.progress(_STARTING)
    except KeyboardInterrupt:
        raise Interrupted("The script was not run.") from None
    finally:
        if not quiet:
            connection.ui.frontend.progress("", final=True)
