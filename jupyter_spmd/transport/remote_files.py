"""Reading and writing the state folder's files through a shell."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Callable, Mapping
from shlex import quote

from ..protocol.errors import SpmdError
from .shell import Shell

_PART_BYTES = 2**20


def write_files(shell: Shell, folder: str, texts: Mapping[str, str]) -> None:
    """Each appears whole or not at all, in folders that only the user can enter."""
    lines = [f"mkdir -p {quote(folder)}"]
    for name, text in texts.items():
        path, data = f"{folder}/{name}", text.encode()
        draft = f"{quote(path)}.$$"
        lines += [
            # printf is built in, so the content is in no process's arguments.
            f"printf %s '{base64.b64encode(data).decode()}' | base64 --decode >{draft}",
            f"mv -f {draft} {quote(path)}",
        ]
    change_files(shell, "\n".join(lines))


def write_bulk(shell: Shell, path: str, data: bytes) -> None:
    """As `write_files`, for one file, and many times quicker for a large one."""
    draft = f"{quote(path)}.$$"
    lines = (
        f"mkdir -p {quote(path.rpartition('/')[0])}",
        f"cat >{draft}",
        f"[ $(wc -c <{draft}) -eq {len(data)} ] || {{ rm {draft}; echo Cut short.; false; }}",
        f"mv -f {draft} {quote(path)}",
    )
    change_files(shell, "\n".join(lines), data)


def write_large_file(shell: Shell, path: str, data: bytes, advance: Callable[[int], None]) -> None:
    """In parts, so that no command takes long and an interrupt gets its turn."""
    parts = f"{path}.{secrets.token_hex(4)}"
    try:
        for start in range(0, len(data), _PART_BYTES):
            part = data[start : start + _PART_BYTES]
            write_bulk(shell, f"{parts}/{start:012}", part)
            advance(len(part))
        whole = f"{quote(parts)}/whole"
        change_files(shell, f"cat {quote(parts)}/0* >{whole}\nmv -f {whole} {quote(path)}")
    finally:
        shell.run(f"rm -rf {quote(parts)}")


def change_files(shell: Shell, script: str, data: bytes = b"") -> None:
    result = shell.run(f"set -e\numask 077\n{script}", data)
    if result.status:
        raise SpmdError(
            f"Cannot write to the state folder on {shell.transport.name}:\n"
            f"{result.output.strip()}\n"
            "Free some space there, or pass another state_dir=."
        )


def read_files(shell: Shell, folder: str, patterns: str, first: str = "") -> dict[str, str]:
    """The files under `folder` that match our own shell `patterns`, by relative path.

    `first` is shell to run there before.
    """
    # A pattern lists the file's folder, which makes NFS notice new files. Opening one that is
    # still absent would have that remembered.
    script = f"""cd {quote(folder)} 2>/dev/null || exit
    {first}for file in {patterns}; do
        set -- "${{file%?}}"["${{file: -1}}"] && [ "$1" = "$file" ] || continue
        if text=$(cat "$file" 2>/dev/null); then printf '%s\\0%s\\0' "$file" "$text"; fi
    done"""
    fields = shell.run(script).output.split("\0")
    return dict(zip(fields[::2], fields[1::2], strict=False))
