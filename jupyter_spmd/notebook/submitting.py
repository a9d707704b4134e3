"""Reading the line of `%spmd_submit`."""

from __future__ import annotations

from typing import Any

from ..schedulers.batch.request import OPTIONS, option_name
from .options import ScriptLine, read_options, split_script_line


def read_submission(
    line: str, setup: str, namespace: dict[str, Any]
) -> tuple[dict[str, str], ScriptLine]:
    parts = split_script_line(line, namespace, "spmd_submit", ("dry_run",))
    options = read_options(
        parts.options,
        namespace,
        option_name,
        is_switch=lambda name: name == "dry_run",
        expands=lambda name: name not in OPTIONS or OPTIONS[name].expands,
    )
    if setup.strip():
        options["setup"] = f"{options.get('setup', '')}\n{setup}"
    return options, parts
