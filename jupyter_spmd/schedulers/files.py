"""Reading and writing the state folder's files through a shell."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from shlex import quote

from ..protocol.errors import SpmdError
from ..transport.shell import Shell


def write_files(shell: Shell, files: Mapping[str, bytes]) -> None:
    """Each appears whole or not at all, in folders that only the user can enter."""
    lines = ["set -e", "umask 077"]
    for path, data in files.items():
        draft = f"{quote(path)}.$$"
        lines += [
            f"mkdir -p {quote(path.rpartition('/')[0])}",
            # printf is built in, so the content is in no process's arguments.
            f"printf %s '{base64.b64encode(data).decode()}' | base64 --decode >{draft}",
            f"mv -f {draft} {quote(path)}",
        ]
    result = shell.run("\n".join(lines))
    if result.status:
        raise SpmdError(
            f"Cannot write to the state folder on {shell.transport.name}:\n"
            f"{result.output.strip()}\n"
            "Free some space there, or pass another state_dir=."
        )


def read_files(shell: Shell, folder: str, patterns: str) -> dict[str, str]:
    """The files under `folder` that match our own shell `patterns`, by relative path."""
    # Listing the folder makes NFS notice new files.
    script = f"""cd {quote(folder)} 2>/dev/null && ls >/dev/null && for file in {patterns}; do
        if text=$(cat "$file" 2>/dev/null); then printf '%s\\0%s\\0' "$file" "$text"; fi
    done"""
    fields = shell.run(script).output.split("\0")
    return dict(zip(fields[::2], fields[1::2], strict=False))
