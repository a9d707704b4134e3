"""Puts the JupyterLab extension into the wheel and the sdist, and builds it if it is out of date.

SPMD_LABEXTENSION says what to do when it is: `auto` (the default) builds it where Node can,
`require` fails where it cannot, and `skip` does not try. An sdist carries the built extension, so
that installing one needs no Node.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SETTING = "SPMD_LABEXTENSION"
MODES = ("auto", "require", "skip")
INSTALLED_AT = "share/jupyter/labextensions/jupyter-spmd"
_SOURCES = ("package*.json", "tsconfig.json", "schema/*", "src/*", "style/*")
_STEP_TIMEOUT_S = 600
_LOG_LINES = 20


class NotBuilt(Exception):
    pass


class LabextensionHook(BuildHookInterface):  # type: ignore[type-arg]  # differs by release
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        mode = os.environ.get(SETTING) or "auto"
        if mode not in MODES:
            raise SystemExit(f"{SETTING} is {mode!r}. Set it to one of {', '.join(MODES)}.")
        folder = Path(self.root, "labextension")
        bundle = folder / "dist"
        if not _is_stamped(bundle, _digest(folder, _SOURCES)):
            if mode == "skip":
                return
            try:
                _build(folder)
            except NotBuilt as cause:
                if mode == "require":
                    raise SystemExit(f"The JupyterLab extension was not built: {cause}") from None
                _warn(
                    f"jupyter_spmd comes without its JupyterLab extension: {cause}\n"
                    "The magics and the widget work without it. For the status bar and the side "
                    "panel, install again with Node.js 20.19 or newer on PATH."
                )
                return
        if self.target_name == "sdist":
            build_data["force_include"][str(bundle)] = "labextension/dist"
        else:
            build_data["shared_data"][str(bundle)] = INSTALLED_AT


def _build(folder: Path) -> None:
    packages, locked = folder / "node_modules", _digest(folder, ["package-lock.json"])
    if not _is_stamped(packages, locked):
        _npm(folder, "ci", "--include=dev", "--ignore-scripts", "--no-audit", "--fetch-retries=1")
        (packages / "stamp").write_text(locked)
    _npm(folder, "run", "build")
    (folder / "dist" / "stamp").write_text(_digest(folder, _SOURCES))


def _npm(folder: Path, *arguments: str) -> None:
    if not (npm := shutil.which("npm")):
        raise NotBuilt("there is no npm on PATH.")
    try:
        done = subprocess.run(
            [npm, *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_STEP_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotBuilt(f"`npm {arguments[0]}` could not run: {error}") from error
    if done.returncode:
        log = "\n".join(done.stdout.splitlines()[-_LOG_LINES:])
        raise NotBuilt(f"`npm {' '.join(arguments)}` exited with {done.returncode}.\n{log}")


def _digest(folder: Path, patterns: Iterable[str]) -> str:
    """Of contents, since neither git nor an sdist keeps the files' times."""
    digest = hashlib.sha256()
    for path in sorted(p for pattern in patterns for p in folder.glob(pattern) if p.is_file()):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _is_stamped(made: Path, digest: str) -> bool:
    return (made / "stamp").is_file() and (made / "stamp").read_text() == digest


def _warn(text: str) -> None:
    print(text, file=sys.stderr)
    if not sys.stderr.isatty():  # pip hides the output of a build that succeeds
        with contextlib.suppress(OSError):
            terminal = os.open("CONOUT$" if os.name == "nt" else "/dev/tty", os.O_WRONLY)
            with open(terminal, "w") as stream:
                stream.write(f"\n{text}\n")
