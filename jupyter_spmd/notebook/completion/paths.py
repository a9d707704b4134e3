"""Tab for the paths of `%spmd_sync`, `%spmd_fetch` and `%spmd_run`."""

from __future__ import annotations

import os
import re

from ...client import session
from ...client.quick_queries import look_up
from ...protocol.completion import Match, Question, Topic

_WORD = re.compile(r"""(?:\\.|"[^"]*"?|'[^']*'?|[^\s"'])+""")
_OPTION = re.compile(r"-{0,2}rank=(\S*)")


def offer(magic: str, line: str) -> tuple[str, list[Match]]:
    """The unfinished path at the end of a magic's line, and what it could become."""
    *before, last = _WORD.findall(line + "\0")
    last = last.removesuffix("\0")
    quote = last[:1] if last[:1] in "\"'" else ""
    typed = last[len(quote) :]
    prefix = typed if quote else re.sub(r"""\\([\s'"$])""", r"\1", typed)
    ranks = [option[1] for word in before if (option := _OPTION.fullmatch(word))]
    position = len(before) - len(ranks)
    if (magic, position) == ("spmd_fetch", 0):
        found = look_up(
            session.default, Question(Topic.PATHS, prefix), ranks[0] if ranks else "0"
        ).matches
        paths = [match.text for match in found]
    elif magic == "spmd_run":
        paths = _local_paths(prefix, with_files=True)
    else:
        is_local = (magic, position) in (("spmd_fetch", 1), ("spmd_sync", 0))
        paths = _local_paths(prefix) if is_local else []
    endings = (path[len(prefix) :] for path in paths)
    escaped = (end if quote else re.sub(r"""[\s'"$]""", r"\\\g<0>", end) for end in endings)
    return typed, [Match(typed + end, "path") for end in escaped]


def _local_paths(prefix: str, with_files: bool = False) -> list[str]:
    folder, start = os.path.split(prefix)
    try:
        with os.scandir(os.path.expanduser(folder) or ".") as entries:
            found = [
                e.name + ("/" if os.path.isdir(e) else "")
                for e in entries
                if e.name.startswith(start)
            ]
    except (OSError, ValueError):  # what was typed is no folder that can be read
        return []
    names = sorted(name for name in found if with_files or name[-1] == "/")
    return [prefix + name[len(start) :] for name in names if start or name[0] != "."]
