"""Becoming the script, with its arguments expanded for this rank."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

from ...protocol import batch_records, records
from ...protocol.expansion import expand, unset_in

# With a plain -m, the working folder's code would come before the snapshot's.
_AS_MODULE = """import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)"""
_OF_THE_RANK = re.compile(r"\$\{?\w*(RANK|WORLD_SIZE|MASTER_|TORCHELASTIC_)")


def read_record(folder: Path) -> batch_records.RunRecord:
    return batch_records.load((folder / records.RECORD).read_text())


def requested(folder: Path, env: Mapping[str, str], of_the_rank: bool) -> dict[str, str]:
    """The user's `env`: either the values that refer to torchrun's variables, or the others."""
    asked = records.load(records.Secrets, (folder / records.SECRETS).read_text()).env
    return {
        name: expand(value, env)
        for name, value in asked.items()
        if bool(_OF_THE_RANK.search(value)) == of_the_rank
    }


def main(run_folder: str) -> None:
    folder = Path(run_folder)
    record = read_record(folder)
    env = os.environ | requested(folder, os.environ, of_the_rank=True)
    for name in unset_in((record.script, *record.arguments), env):
        sys.exit(f"jupyter_spmd: ${name} is not set in the job. Write $$ for a dollar sign.")
    words = [expand(word, env) for word in (record.script, *record.arguments)]
    before = ["-c", _AS_MODULE, str(folder / batch_records.CODE)] if record.is_module else ["--"]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, "-u", *before, *words], env)
