"""Reading the line of `%spmd_submit`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...options.batch_request import option_name
from ...protocol.errors import SpmdError
from .magic_options import read_job_options
from .words import ScriptLine, split_script_line

_LIKE_AN_OPTION = re.compile("(nodes|gpus|procs|time|partition|account|launcher|requeue)=")


def read_submission(
    line: str, setup: str, namespace: Mapping[str, Any]
) -> tuple[dict[str, str], ScriptLine]:
    parts = split_script_line(line, namespace, "spmd_submit", ("dry_run",))
    if "dry_run" in parts.arguments:
        raise SpmdError("Nothing was submitted. Options such as dry_run go before the script.")
    if late := [word for word in parts.arguments if _LIKE_AN_OPTION.match(word)]:
        print(f"Warning: the script gets {' '.join(late)}. The job's options go before it.")
    return read_job_options(parts.options, setup, namespace, option_name), parts
