"""Where fetched files may be written. The names come from the cluster, and are not trusted."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ...protocol.errors import SpmdError

_NOT_ON_WINDOWS = re.compile(
    r"""[<>:"\\|?*\x00-\x1f] | [. ]\Z
      | \A(?=(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[0-9¹²³])\ *(?:\.|\Z)).""",
    re.VERBOSE | re.IGNORECASE,
)


def local_parts(name: str, windows: bool = os.name == "nt") -> list[str]:
    """On Windows, what a name cannot hold is written as in a URL: `12:30` becomes `12%3A30`."""
    parts = name.split("/")
    if "\0" in name or {"", ".", ".."} & set(parts):
        raise refusal(name)
    if windows:
        return [_NOT_ON_WINDOWS.sub(lambda bad: f"%{ord(bad[0]):02X}", part) for part in parts]
    return parts


def refusal(name: str) -> SpmdError:
    return SpmdError(
        f"Nothing was fetched: the node sent the name {name[:200]!r}, which is outside what was "
        "asked for."
    )


class Landing:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._checked: set[Path] = set()

    def place(self, parts: list[str], is_folder: bool) -> Path:
        """A link in a file's own place is replaced, and so never followed."""
        path = self._root.joinpath(*parts)
        if (folder := path if is_folder else path.parent) not in self._checked:
            if not (real := Path(os.path.realpath(folder))).is_relative_to(self._root):
                raise SpmdError(
                    f"Nothing was fetched: {folder} is a link to {real}, outside the destination. "
                    "To write there, name it as the destination."
                )
            self._checked.add(folder)
        return path
